/* The kernels with BF16 dot products, against decoding, on the levels that have them. */
#include "kernel_support.h"
#include "matmul/activations.h"
#include "os/pages.h"
#include "store/reader.h"
#include "threads/parallel.h"

enum { ROWS = 21, TOKENS = MK_MAX_TOKENS };

/* Between them, these give blocks of every length, and a column order. */
static const struct recipe recipes[] = {
    {"BF16", .weights = MOEKIT_BF16},
    {"fp8 by row", MOEKIT_FP8_E4M3, MOEKIT_F32, 1, 0, .offsets = NO_OFFSETS},
    {"fp8 by 128", MOEKIT_FP8_E4M3, MOEKIT_F32, 8, 128, .offsets = NO_OFFSETS},
    {"fp8 by 192", MOEKIT_FP8_E4M3, MOEKIT_F16, 1, 192, .offsets = NO_OFFSETS},
    {"fp8 by 32", MOEKIT_FP8_E4M3, MOEKIT_E8M0, 1, 32, .offsets = NO_OFFSETS},
    {"fp8 by 24", MOEKIT_FP8_E4M3, MOEKIT_BF16, 5, 24, .offsets = NO_OFFSETS},
};

struct subject {
    const char *name;
    struct mk_settings settings;
    struct mk_pack_request request;
    struct mk_packed packed;
    struct mk_input_needs needs;
    struct mk_activations rows;
    struct mk_pages pages;
    void *room;
    float *weights, *x;
};

static void place(void *object, struct mk_arena *arena) {
    struct subject *s = object;
    mk_packed_place(&s->packed, &s->request, arena);
    mk_input_needs_add(&s->needs, &s->packed, &s->settings);
    s->rows = mk_activations_take(arena, s->needs, TOKENS, s->request.columns);
    s->room = mk_arena_take(arena, mk_gather_bytes(s->needs, TOKENS));
}

/* The first columns of FP8 hold every code but NaN's, 16 in each row. */
static void make_subject(struct subject *s, const struct recipe *recipe, int64_t columns,
                         moekit_precision precision, const char *isa) {
    struct mk_source source = {0};
    struct mk_reader reader;
    OK(random_matrix(recipe, ROWS, columns, &seed, &source.matrix, &failure));
    OK(mk_reader_open(&reader, &source, MOEKIT_QUANTIZE_NONE, &failure));
    *s = (struct subject){recipe->name, .request = {reader.layout, ROWS, columns, false, false},
                          .weights = TAKE(float, ROWS *columns),
                          .x = random_floats(TOKENS * columns, 1)};
    moekit_options options = options_with(precision, 1, isa);
    OK(mk_settings_init(&s->settings, &options, &failure));
    OK(mk_pages_carve(&s->pages, place, s, &failure));
    if (s->packed.reordered) mk_pack_column_order(&s->packed, NULL, NULL, reader.layout.group);
    for (int64_t row = 0; row < ROWS; row++) {
        OK(mk_reader_split(&reader, row, &failure));
        for (int64_t i = 0; reader.layout.values == MK_FLOAT8 && i < mk_min(16, columns); i++)
            if ((16 * row + i) % 128 != 127) reader.row.codes[i] = (uint8_t)(16 * row + i);
        mk_decode_row(&reader.layout, &reader.row, NULL, columns, s->weights + row * columns);
        mk_pack_row(&s->packed, row, &reader.row, take(s->packed.kblocks * MK_KBLOCK));
    }
    mk_reader_close(&reader);
    free_random_matrix(&source.matrix);
}

struct call {
    const struct mk_operand *operand;
    int64_t panel;
    mk_panel_sums *sums;
};

static void multiply_task(const void *context, struct mk_range range) {
    const struct call *call = context;
    mk_multiply_panel(call->operand, call->panel, call->sums);
}

/* Returns the sums before they are rounded. */
static void multiply(const struct subject *s, const int32_t *indices, int64_t first, int64_t tokens,
                     int64_t panel, mk_panel_sums *sums) {
    struct mk_operand operand;
    mk_operand_bind(&operand, &s->settings, &s->packed, &s->rows, indices, first, tokens, s->room);
    operand.round = false;
    mk_parallel(1, 1, multiply_task, &(struct call){&operand, panel, sums});
}

static void check_sum(const struct subject *s, int64_t token, int64_t row, float got) {
    int64_t columns = s->request.columns;
    bool split = s->settings.precision != MOEKIT_PRECISION_BF16;
    double want = 0;
    double magnitudes = 0;
    for (int64_t i = 0; i < columns; i++) {
        float x = s->x[token * columns + i];
        double term = (double)s->weights[row * columns + i] * (split ? x : mk_round_bf16(x));
        want += term;
        magnitudes += fabs(term);
    }
    if (!(fabs(got - want) <= (2e-6 + (split ? 0x1p-16 : 0)) * magnitudes))
        STOP("%s on %s, %" PRId64 " columns, token %" PRId64 ", row %" PRId64 ": %.9g, not %.9g",
             s->name, s->settings.isa, columns, token, row, got, want);
}

/* The first 16 tokens each pick one column, so that no wrong weight can hide in a sum. */
static void check_subject(struct subject *s, bool every_count) {
    int64_t columns = s->request.columns;
    int32_t shuffled[TOKENS];
    for (int64_t i = 0; i < 16 * columns; i++) s->x[i] = i % columns == i / columns ? 1 : 0;
    for (int32_t t = 0; t < TOKENS; t++) {
        mk_activations_set(&s->settings, &s->rows, t, s->x + t * columns);
        shuffled[t] = t * 19 % TOKENS;
    }
    _Alignas(MK_CACHE_LINE) mk_panel_sums all[TOKENS];
    _Alignas(MK_CACHE_LINE) mk_panel_sums some[TOKENS];
    for (int64_t panel = 0; panel < s->packed.panels; panel++) {
        multiply(s, NULL, 0, TOKENS, panel, all);
        for (int64_t row = panel * MK_PANEL; row < mk_min(ROWS, (panel + 1) * MK_PANEL); row++)
            for (int64_t t = 0; t < TOKENS; t++) check_sum(s, t, row, all[t][row % MK_PANEL]);
    }
    for (int64_t count = 1; every_count && count < TOKENS; count += count < 18 ? 1 : 7) {
        int64_t first = TOKENS - count;
        const int32_t *indices = count % 3 ? NULL : shuffled;
        multiply(s, indices, first, count, s->packed.panels - 1, some);
        for (int64_t t = first; t < TOKENS; t++)
            assert_memory_equal(some[t - first], all[indices ? indices[t] : t], sizeof *some);
    }
}

static const struct mk_cpu_kernel *dots_of(const struct mk_kernels *kernels,
                                           moekit_precision precision) {
    return precision == MOEKIT_PRECISION_BF16 ? &kernels->bf16 : &kernels->split_bf16;
}

/* Returns false if the level has no dot products for that precision. */
static bool check_level(const char *isa, moekit_precision precision) {
    static const int64_t lengths[] = {1, 95, 300, 544};
    struct mk_kernels kernels;
    OK(mk_kernels_init(&kernels, isa, NULL, &failure));
    if (!dots_of(&kernels, precision)->run) return false;
    for (int i = 0; i < MK_COUNT(recipes) * MK_COUNT(lengths); i++) {
        struct subject s;
        int64_t columns = lengths[i % MK_COUNT(lengths)];
        make_subject(&s, &recipes[i / MK_COUNT(lengths)], columns, precision, isa);
        assert_ptr_equal(mk_kernel_for(&s.settings, &s.packed),
                         dots_of(&s.settings.kernels, precision));
        check_subject(&s, columns == 300);
        mk_pages_free(&s.pages);
    }
    return true;
}

static void every_count_of_tokens_matches_the_decoding(void **state) {
    int levels = 0;
    for (int isa = 0; isa_under_test(isa); isa++) {
        bool has_dots = check_level(isa_under_test(isa), MOEKIT_PRECISION_BF16);
        assert_true(has_dots || !chosen_isas);
        levels += has_dots;
        check_level(isa_under_test(isa), MOEKIT_PRECISION_FAST);
    }
    if (levels == 0) skip();
}

/* Dot products would round the first two, and mix the scales of the third. */
static void other_weights_keep_the_f32_kernel(void **state) {
    static const struct recipe others[] = {
        {"F16", .weights = MOEKIT_F16},
        {"F32", .weights = MOEKIT_F32},
        {"fp8 by 48", MOEKIT_FP8_E4M3, MOEKIT_F32, 1, 48, .offsets = NO_OFFSETS},
    };
    for (int isa = 0; isa_under_test(isa); isa++)
        for (int i = 0; i < MK_COUNT(others); i++) {
            struct subject s;
            make_subject(&s, &others[i], 96, MOEKIT_PRECISION_BF16, isa_under_test(isa));
            assert_ptr_equal(mk_kernel_for(&s.settings, &s.packed), &s.settings.kernels.floating);
            check_subject(&s, false);
            mk_pages_free(&s.pages);
        }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        TEST(every_count_of_tokens_matches_the_decoding),
        TEST(other_weights_keep_the_f32_kernel),
    };
    choose_isas(count, arguments);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
