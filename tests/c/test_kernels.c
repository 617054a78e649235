/* Every layout on every instruction set, against its decoding. */
#include "format/format.h"
#include "format/split.h"
#include "kernel_support.h"
#include "matmul/activations.h"
#include "os/pages.h"
#include "store/reader.h"

/* Vector kernels make every shape of tile within FEW_TOKENS. AMX needs a whole batch. */
enum { ROWS = 21, FEW_TOKENS = 23, TOKENS = MK_MAX_TOKENS };

/* What the benchmark's recipes leave out: other code widths, scale types and group sizes. */
static const struct recipe more_recipes[] = {
    {"uint2 by 16", MOEKIT_UINT2, MOEKIT_F16, 1, 16, .offsets = ZERO_POINTS},
    {"uint2 by 64", MOEKIT_UINT2, MOEKIT_F32, 1, 64, .offsets = MINIMUMS},
    {"uint3 by 32", MOEKIT_UINT3, MOEKIT_F16, 1, 32, .offsets = MINIMUMS},
    {"gptq3 by 64", MOEKIT_GPTQ3, MOEKIT_F16, 1, 64, .offsets = ZERO_POINTS},
    {"uint4 by 48", MOEKIT_UINT4, MOEKIT_F32, 1, 48, .offsets = NO_OFFSETS},
    {"uint4 by 7", MOEKIT_UINT4, MOEKIT_F32, 1, 7, .offsets = ZERO_POINTS},
    {"uint4 by 20, scattered", MOEKIT_UINT4, MOEKIT_E8M0, 3, 20, ZERO_POINTS, .scattered = true},
    {"uint5 by 16", MOEKIT_UINT5, MOEKIT_BF16, 1, 16, .offsets = NO_OFFSETS},
    {"uint6 by 96", MOEKIT_UINT6, MOEKIT_BF16, 1, 96, .offsets = MINIMUMS},
    {"uint8 by 16", MOEKIT_UINT8, MOEKIT_FP8_E4M3, 1, 16, .offsets = ZERO_POINTS},
    {"fp8 by 32 x 32", MOEKIT_FP8_E4M3, MOEKIT_E8M0, 32, 32, .offsets = NO_OFFSETS},
    {"fp8 by 3 x 384", MOEKIT_FP8_E4M3, MOEKIT_BF16, 3, 384, .offsets = NO_OFFSETS},
    {"fp8 by 5 x 24", MOEKIT_FP8_E4M3, MOEKIT_BF16, 5, 24, .offsets = NO_OFFSETS},
};

static uint8_t extreme_code(const struct mk_layout *layout, float sign) {
    uint8_t best[4] = {0};
    for (int i = 1; i < 1 << layout->bits; i++) {
        uint8_t code[4] = {(uint8_t)i};
        if (sign * mk_code_value(layout, code) > sign * mk_code_value(layout, best))
            best[0] = code[0];
    }
    return best[0];
}

/* Rows 0 and 1 get the codes that could overflow a sum, and 2 and 3 the ends of the scales. */
static void make_extreme(const struct mk_layout *layout, const struct mk_row *row, int64_t index,
                         int64_t columns) {
    static const uint32_t scales[][2] = {[MK_SCALE_F32] = {0x0D000000, 0xEB000000},
                                         [MK_SCALE_F16] = {0x0001, 0xFBFF},
                                         [MK_SCALE_BF16] = {0x0D00, 0xEB00},
                                         [MK_SCALE_E8M0] = {0, 200},
                                         [MK_SCALE_E4M3] = {0x01, 0xFE},
                                         [MK_SCALE_SUB_I8] = {0x7F, 0x80},
                                         [MK_SCALE_SUB_U8] = {0, 0xFF},
                                         [MK_SCALE_SUB_U4] = {0xF0, 0xFF}};
    if (index < 2 && layout->bits <= 8)
        memset(row->codes, extreme_code(layout, index ? -1 : 1), columns);
    if (index != 2 && index != 3) return;
    int64_t bytes = mk_scale_bytes(layout->scaling);
    for (int64_t group = 0; group < mk_ceil_div(columns, layout->group); group++)
        memcpy(row->scales + group * bytes, &scales[layout->scaling][index - 2], bytes);
    row->super_scales[0] = (uint16_t)scales[MK_SCALE_F16][index - 2];
    if (layout->values == MK_FLOAT16) memset(row->codes, index == 2 ? 0x01 : 0x7B, 2 * columns);
}

struct subject {
    const char *name;
    struct mk_pack_request request;
    struct mk_packed packed;
    struct mk_pages pages;
    int64_t columns;
    float *weights, *x;
    float *rounded_weights; /* as integer kernels see them, which differs for an exact table */
};

static void place(void *object, struct mk_arena *arena) {
    struct subject *s = object;
    mk_packed_place(&s->packed, &s->request, arena);
}

/* A `small_scale` other than 0 goes to all groups of the first four rows. */
static void make_subject(struct subject *s, const struct recipe *recipe, int64_t columns,
                         int small_scale) {
    struct mk_source source = {0};
    struct mk_reader reader;
    OK(random_matrix(recipe, ROWS, columns, &seed, &source.matrix, &failure));
    OK(mk_reader_open(&reader, &source, MOEKIT_QUANTIZE_NONE, &failure));
    *s = (struct subject){recipe->name,
                          {reader.layout, ROWS, columns, reader.groups != NULL, .has_bias = false},
                          .columns = columns,
                          TAKE(float, ROWS *columns),
                          TAKE(float, TOKENS *columns),
                          TAKE(float, ROWS *columns)};
    OK(mk_pages_carve(&s->pages, place, s, &failure));
    if (s->packed.reordered)
        mk_pack_column_order(&s->packed, reader.groups, reader.places, reader.layout.group);
    uint8_t *spare = take(s->packed.kblocks * MK_KBLOCK);
    for (int64_t row = 0; row < ROWS; row++) {
        OK(mk_reader_split(&reader, row, &failure));
        make_extreme(&reader.layout, &reader.row, row, columns);
        if (small_scale && row < 4)
            memset(reader.row.scales, small_scale, columns / reader.layout.group);
        mk_decode_row(&reader.layout, &reader.row, reader.groups, columns,
                      s->weights + row * columns);
        struct mk_layout rounded = reader.layout;
        rounded.exact_table = NULL;
        mk_decode_row(&rounded, &reader.row, reader.groups, columns,
                      s->rounded_weights + row * columns);
        mk_pack_row(&s->packed, row, &reader.row, spare);
    }
    mk_reader_close(&reader);
    free_random_matrix(&source.matrix);

    /* Values that int8 holds exactly in any K-block, so that the bound can be tight. The first two
     * tokens are the largest throughout. */
    for (int64_t i = 0; i < TOKENS * columns; i++) {
        int64_t token = i / columns;
        int64_t code = (int64_t)(mk_random_bits(&seed) % 255) - 127;
        if (s->packed.reordered || i % columns % MK_KBLOCK == 0) code = code < 0 ? -127 : 127;
        if (token < 2) code = token ? -127 : 127;
        s->x[i] = ldexpf((float)code, (int)(token % FEW_TOKENS) - 8);
    }
}

/* Pairs round even those values, so their kernels answer for what they were given. */
static const float *inputs_of(const struct subject *s, const struct mk_operand *operand) {
    float *x = TAKE(float, TOKENS * s->columns);
    for (int64_t t = 0; t < operand->tokens; t++)
        for (int64_t i = 0; i < s->packed.kblocks * MK_KBLOCK; i++) {
            int64_t column = s->packed.reordered ? s->packed.column_order[i] : i;
            if (column < 0 || column >= s->columns) continue;
            x[t * s->columns + column] = (float)paired_value(operand->x[t], i);
            assert_true(fabsf(x[t * s->columns + column] - s->x[t * s->columns + column]) <=
                        ldexpf(1.01F, (int)t - 8));
        }
    return x;
}

static void check_sum(const struct subject *s, const float *x, const struct mk_settings *settings,
                      int64_t token, int64_t row, float got) {
    const float *weights =
        mk_quantizes_activations(settings->precision) ? s->rounded_weights : s->weights;
    double want = 0;
    double inputs = 0;
    double largest = 0;
    for (int64_t i = 0; i < s->columns; i++) {
        double weight = weights[row * s->columns + i];
        want += weight * x[token * s->columns + i];
        inputs += fabsf(x[token * s->columns + i]);
        largest = fmax(largest, fabs(weight));
    }
    /* A lone weight can be far smaller than the offset that it is computed from, and so can a row
     * whose one code is its zero point. */
    if (s->columns == 1 || (row < 2 && largest == 0)) largest += 1;
    if (!(fabs(got - want) <= 2e-6 * inputs * largest + 1e-37))
        STOP("%s on %s, %" PRId64 " columns, token %" PRId64 ", row %" PRId64 ": %.9g, not %.9g",
             s->name, settings->isa, s->columns, token, row, got, want);
}

/* Between them, these counts make every shape of tile. */
static const int64_t all_counts[] = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11,
                                     12, 14, 16, 18, 20, 21, 29, 32, 33, 41, 0};
static const int64_t few_counts[] = {1, 6, 0};

static void check_subject(const struct subject *s, moekit_options options, const int64_t *counts) {
    struct mk_settings settings;
    OK(mk_settings_init(&settings, &options, &failure));
    struct mk_input_needs needs = {0};
    mk_input_needs_add(&needs, &s->packed, &settings);
    int64_t tokens = mk_kernel_for(&settings, &s->packed)->tile < 16 ? FEW_TOKENS : TOKENS;
    struct mk_pages pages;
    OK(mk_pages_create(&pages, TOKENS * mk_activation_bytes(needs, s->columns), "rows", &failure));
    struct mk_activations rows =
        mk_activations_take(&(struct mk_arena){pages.data, 0}, needs, TOKENS, s->columns);
    for (int64_t t = 0; t < tokens; t++)
        mk_activations_set(&settings, &rows, t, s->x + t * s->columns);
    void *room = take(mk_reorder_bytes(needs, TOKENS));

    _Alignas(MK_CACHE_LINE) mk_panel_sums all[TOKENS];
    _Alignas(MK_CACHE_LINE) mk_panel_sums some[TOKENS];
    struct mk_operand operand;
    for (int64_t panel = 0; panel < s->packed.panels; panel++) {
        mk_operand_bind(&operand, &settings, &s->packed, &rows, NULL, 0, tokens, room);
        mk_multiply_panel(&operand, panel, all);
        const float *x = rows.forms[MK_FORM_PAIRS] ? inputs_of(s, &operand) : s->x;
        for (int64_t row = panel * MK_PANEL; row < mk_min(ROWS, (panel + 1) * MK_PANEL); row++)
            for (int64_t t = 0; t < tokens; t++)
                check_sum(s, x, &settings, t, row, all[t][row % MK_PANEL]);
        /* Every tile shape gives the same bits. */
        for (int i = 0; counts[i] && counts[i] < tokens; i++) {
            operand.tokens = counts[i];
            mk_multiply_panel(&operand, panel, some);
            assert_memory_equal(some, all, operand.tokens * sizeof *some);
        }
    }
    mk_pages_free(&pages);
}

/* A kernel that a level inherits is tested with the level before. */
static bool has_own_float_kernel(const char *isa) {
    struct mk_kernels before = {0};
    struct mk_kernels own;
    OK(mk_kernels_init(&own, isa, NULL, &failure));
    for (int i = 0; strcmp(moekit_isa_name(i), isa) != 0; i++)
        OK(mk_kernels_init(&before, moekit_isa_name(i), NULL, &failure));
    return own.floating.run != before.floating.run;
}

static void check_recipe(const struct recipe *recipe, bool covered[MK_VARIANT_COUNT]) {
    static const int64_t lengths[] = {1, 17, 32, 95, 256, 300, 544};
    int64_t block = mk_max(1, mk_format(recipe->weights)->block_weights);
    int64_t last = 0;
    for (int i = 0; i < MK_COUNT(lengths); i++) {
        if (mk_round_up(lengths[i], block) == last) continue;
        last = mk_round_up(lengths[i], block);
        struct subject s;
        make_subject(&s, recipe, last, 0);
        if (mk_is_integer(&s.packed.layout)) covered[s.packed.variant] = true;
        for (int isa = 0; isa_under_test(isa); isa++) {
            const char *name = isa_under_test(isa);
            /* The first length past a block has both a whole block and, where it may, a short one.
             */
            bool every_tile = last > MK_SUPERBLOCK && last <= 2 * MK_SUPERBLOCK;
            const int64_t *counts = every_tile ? all_counts : few_counts;
            bool integer = mk_is_integer(&s.packed.layout);
            if (integer) check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, name), counts);
            if (integer && mk_fine_variant(&s.packed) != s.packed.variant)
                check_subject(&s, options_with(MOEKIT_PRECISION_FINE, 1, name), counts);
            if (has_own_float_kernel(name))
                check_subject(&s, options_with(MOEKIT_PRECISION_F32, 1, name),
                              integer ? few_counts : counts);
        }
        mk_pages_free(&s.pages);
    }
}

static void every_layout_matches_its_decoding(void **state) {
    bool covered[MK_VARIANT_COUNT] = {0};
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) check_recipe(&recipe, covered);
    for (int i = 0; i < MK_COUNT(more_recipes); i++) check_recipe(&more_recipes[i], covered);
    for (int i = 0; i < MK_VARIANT_COUNT; i++)
        if (!covered[i]) STOP("no recipe reaches coding %d", i);
}

/* Kernels may lengthen their 16-bit chains when the activations are small enough. This walks the
 * activations across that edge, against the rows of the largest codes. */
static void no_size_of_activation_overflows_a_sum(void **state) {
    static const char *const names[] = {"MXFP4", "Q5_0",    "Q4_K",  "Q5_K",
                                        "Q6_K",  "IQ2_XXS", "IQ2_S", "IQ3_XXS"};
    for (int i = 0; i < MK_COUNT(names); i++) {
        struct recipe recipe;
        struct subject s;
        OK(find_recipe(names[i], &recipe, &failure));
        make_subject(&s, &recipe, MK_SUPERBLOCK, 0);
        for (int level = 56; level <= 100; level++) {
            for (int j = 0; j < TOKENS * MK_SUPERBLOCK; j++) {
                int column = j % MK_SUPERBLOCK;
                bool loud =
                    column / MK_KBLOCK == level % 7 + 1 && (j / MK_SUPERBLOCK + level) % 4 == 0;
                s.x[j] = (float)(column % MK_KBLOCK == 0
                                     ? 127
                                     : loud * (j / MK_SUPERBLOCK % 8 < 4 ? level : -level));
            }
            for (int isa = 0; isa_under_test(isa); isa++)
                check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, isa_under_test(isa)),
                              few_counts);
        }
        mk_pages_free(&s.pages);
    }
}

/* Kernels may multiply Q3_K's codes by their scales in bytes, for the scales that a file can hold.
 */
static void no_small_scale_overflows_a_byte(void **state) {
    static const int scales[] = {-33, -32, 31, 32, 33};
    struct recipe recipe;
    OK(find_recipe("Q3_K", &recipe, &failure));
    for (int i = 0; i < MK_COUNT(scales); i++) {
        struct subject s;
        make_subject(&s, &recipe, MK_SUPERBLOCK, scales[i]);
        for (int isa = 0; isa_under_test(isa); isa++)
            check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, isa_under_test(isa)),
                          all_counts);
        mk_pages_free(&s.pages);
    }
}

/* AMX multiplies each scale by a large constant, unless that could overflow. Subscaled activations
 * use up 14 bits of the range, so their kernels do not reach weights as large as these 1e33. */
static void no_large_scale_overflows_a_float(void **state) {
    struct recipe recipe;
    struct subject s;
    OK(find_recipe("MXFP4", &recipe, &failure));
    make_subject(&s, &recipe, MK_SUPERBLOCK, 127 + 108);
    for (int i = 0; i < TOKENS * MK_SUPERBLOCK; i++) s.x[i] = ldexpf(s.x[i], -30);
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        if (kernels.integer[s.packed.variant].form == MK_FORM_SUBSCALED) continue;
        check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, isa_under_test(isa)), few_counts);
    }
    mk_pages_free(&s.pages);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        TEST(every_layout_matches_its_decoding),
        TEST(no_size_of_activation_overflows_a_sum),
        TEST(no_small_scale_overflows_a_byte),
        TEST(no_large_scale_overflows_a_float),
    };
    choose_isas(count, arguments);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
