/* Every layout on every instruction set, against its decoding. */
#include "format/format.h"
#include "format/split.h"
#include "layer/reference.h"
#include "layer/rows.h"
#include "store/reader.h"
#include "support.h"

enum { ROWS = 21, TOKENS = 15 };

/* What the benchmark's recipes leave out: other code widths, scale types and group sizes. */
static const struct recipe more_recipes[] = {
    {"uint2 by 16", MOEKIT_UINT2, MOEKIT_F16, 1, 16, .offsets = ZERO_POINTS},
    {"uint2 by 64", MOEKIT_UINT2, MOEKIT_F32, 1, 64, .offsets = MINIMUMS},
    {"uint3 by 32", MOEKIT_UINT3, MOEKIT_F16, 1, 32, .offsets = MINIMUMS},
    {"uint4 by 48", MOEKIT_UINT4, MOEKIT_F32, 1, 48, .offsets = NO_OFFSETS},
    {"uint4 by 7", MOEKIT_UINT4, MOEKIT_F32, 1, 7, .offsets = ZERO_POINTS},
    {"uint4 by 20, scattered", MOEKIT_UINT4, MOEKIT_E8M0, 3, 20, ZERO_POINTS, .scattered = true},
    {"uint5 by 16", MOEKIT_UINT5, MOEKIT_BF16, 1, 16, .offsets = NO_OFFSETS},
    {"uint6 by 96", MOEKIT_UINT6, MOEKIT_BF16, 1, 96, .offsets = MINIMUMS},
    {"uint8 by 16", MOEKIT_UINT8, MOEKIT_FP8_E4M3, 1, 16, .offsets = ZERO_POINTS},
    {"fp8 by 32 x 32", MOEKIT_FP8_E4M3, MOEKIT_E8M0, 32, 32, .offsets = NO_OFFSETS},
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
    row->supers[0] = (uint16_t)scales[MK_SCALE_F16][index - 2];
    if (layout->values == MK_FLOAT16) memset(row->codes, index == 2 ? 0x01 : 0x7B, 2 * columns);
}

struct subject {
    const char *name;
    struct mk_pack_request request;
    struct mk_packed packed;
    struct mk_pages pages;
    int64_t columns;
    float *weights, *x;
};

static void place(void *object, struct mk_arena *arena) {
    struct subject *s = object;
    mk_packed_place(&s->packed, &s->request, arena);
}

static void make_subject(struct subject *s, const struct recipe *recipe, int64_t columns) {
    struct mk_source source = {0};
    struct mk_reader reader;
    OK(random_matrix(recipe, ROWS, columns, &seed, &source.matrix, &failure));
    OK(mk_reader_open(&reader, &source, MOEKIT_QUANTIZE_NONE, &failure));
    *s = (struct subject){recipe->name,
                          {reader.layout, ROWS, columns, reader.groups != NULL, false},
                          .columns = columns,
                          TAKE(float, ROWS *columns),
                          TAKE(float, TOKENS *columns)};
    OK(mk_pages_carve(&s->pages, place, s, &failure));
    if (s->packed.reordered)
        mk_pack_column_order(&s->packed, reader.groups, reader.places, reader.layout.group);
    uint8_t *spare = take(s->packed.steps * MK_STEP);
    for (int64_t row = 0; row < ROWS; row++) {
        OK(mk_reader_split(&reader, row, &failure));
        make_extreme(&reader.layout, &reader.row, row, columns);
        mk_decode_row(&reader.layout, &reader.row, reader.groups, columns,
                      s->weights + row * columns);
        mk_pack_row(&s->packed, row, &reader.row, spare);
    }
    mk_reader_close(&reader);
    free_random_matrix(&source.matrix);

    /* Values that int8 holds exactly in any step, so that the bound can be tight. The first two
     * tokens are the largest throughout. */
    for (int64_t i = 0; i < TOKENS * columns; i++) {
        int64_t token = i / columns;
        int64_t code = (int64_t)(random_bits(&seed) % 255) - 127;
        if (s->packed.reordered || i % columns % MK_STEP == 0) code = code < 0 ? -127 : 127;
        if (token < 2) code = token ? -127 : 127;
        s->x[i] = ldexpf((float)code, (int)token - 8);
    }
}

static double paired_value(const struct mk_q8_pairs *steps, int64_t column) {
    const struct mk_q8_pairs *at = steps + column / MK_STEP;
    return (double)at->step.scale * at->multipliers[column % MK_STEP / 2] *
           at->step.codes[column % MK_STEP];
}

/* Pairs round even those values, so their kernels answer for what they were given. */
static const float *inputs_of(const struct subject *s, const struct mk_operand *operand) {
    float *x = TAKE(float, TOKENS * s->columns);
    for (int64_t t = 0; t < TOKENS; t++)
        for (int64_t i = 0; i < s->packed.steps * MK_STEP; i++) {
            int64_t column = s->packed.reordered ? s->packed.column_order[i] : i;
            if (column < 0 || column >= s->columns) continue;
            x[t * s->columns + column] = (float)paired_value(operand->x[t], i);
            assert_true(fabsf(x[t * s->columns + column] - s->x[t * s->columns + column]) <=
                        ldexpf(1.01F, (int)t - 8));
        }
    return x;
}

static void check_sum(const struct subject *s, const float *x, const char *isa, int64_t token,
                      int64_t row, float got) {
    double want = 0;
    double inputs = 0;
    double largest = 0;
    for (int64_t i = 0; i < s->columns; i++) {
        double weight = s->weights[row * s->columns + i];
        want += weight * x[token * s->columns + i];
        inputs += fabsf(x[token * s->columns + i]);
        largest = fmax(largest, fabs(weight));
    }
    /* A lone weight can be far smaller than the offset that it is computed from. */
    if (s->columns == 1) largest += 1;
    if (!(fabs(got - want) <= 2e-6 * inputs * largest + 1e-37))
        STOP("%s on %s, %" PRId64 " columns, token %" PRId64 ", row %" PRId64 ": %.9g, not %.9g",
             s->name, isa, s->columns, token, row, got, want);
}

static void check_subject(const struct subject *s, moekit_options options) {
    struct mk_engine engine;
    OK(mk_engine_init(&engine, &options, &failure));
    struct mk_needs needs = {0};
    mk_needs_add(&needs, &s->packed, &engine);
    struct mk_pages pages;
    OK(mk_pages_create(&pages, TOKENS * mk_row_bytes(needs, s->columns), "rows", &failure));
    struct mk_rows rows =
        mk_rows_take(&(struct mk_arena){pages.data, 0}, needs, TOKENS, s->columns);
    for (int64_t t = 0; t < TOKENS; t++) mk_rows_set(&engine, &rows, t, s->x + t * s->columns);
    void *room = take(mk_reorder_bytes(needs, TOKENS));

    _Alignas(MK_CACHE_LINE) mk_panel_sums all[TOKENS];
    _Alignas(MK_CACHE_LINE) mk_panel_sums some[TOKENS];
    struct mk_operand operand;
    for (int64_t panel = 0; panel < s->packed.panels; panel++) {
        mk_bind(&operand, &engine, &s->packed, &rows, NULL, 0, TOKENS, room);
        mk_multiply_panel(&operand, panel, all);
        const float *x = rows.forms[MK_FORM_PAIRS] ? inputs_of(s, &operand) : s->x;
        for (int64_t row = panel * MK_PANEL; row < mk_min(ROWS, (panel + 1) * MK_PANEL); row++)
            for (int64_t t = 0; t < TOKENS; t++)
                check_sum(s, x, engine.isa, t, row, all[t][row % MK_PANEL]);
        /* Every tile shape gives the same bits. */
        for (operand.tokens = 1; operand.tokens < 10; operand.tokens++) {
            mk_multiply_panel(&operand, panel, some);
            assert_memory_equal(some, all, operand.tokens * sizeof *some);
        }
    }
    mk_pages_free(&pages);
}

static void check_recipe(const struct recipe *recipe, bool covered[MK_CODING_COUNT]) {
    static const int64_t lengths[] = {1, 17, 32, 95, 256, 300, 544};
    int64_t block = mk_max(1, mk_format(recipe->weights)->block_weights);
    int64_t last = 0;
    for (int i = 0; i < MK_COUNT(lengths); i++) {
        if (mk_round_up(lengths[i], block) == last) continue;
        last = mk_round_up(lengths[i], block);
        struct subject s;
        make_subject(&s, recipe, last);
        if (mk_is_integer(&s.packed.layout)) covered[s.packed.coding] = true;
        for (int isa = 0; moekit_isa_name(isa); isa++) {
            check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, moekit_isa_name(isa)));
            check_subject(&s, options_with(MOEKIT_PRECISION_F32, 1, moekit_isa_name(isa)));
        }
        mk_pages_free(&s.pages);
    }
}

static void every_layout_matches_its_decoding(void **state) {
    bool covered[MK_CODING_COUNT] = {0};
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) check_recipe(&recipe, covered);
    for (int i = 0; i < MK_COUNT(more_recipes); i++) check_recipe(&more_recipes[i], covered);
    for (int i = 0; i < MK_CODING_COUNT; i++)
        if (!covered[i]) STOP("no recipe reaches coding %d", i);
}

/* Kernels may lengthen their 16-bit chains when the activations are small enough. This walks the
 * activations across that edge, against the rows of the largest codes. */
static void no_size_of_activation_overflows_a_sum(void **state) {
    static const char *const names[] = {"MXFP4",   "Q5_0",  "Q5_K",   "Q6_K",
                                        "IQ2_XXS", "IQ2_S", "IQ3_XXS"};
    for (int i = 0; i < MK_COUNT(names); i++) {
        struct recipe recipe;
        struct subject s;
        OK(find_recipe(names[i], &recipe, &failure));
        make_subject(&s, &recipe, MK_SUPER);
        for (int level = 56; level <= 100; level++) {
            for (int j = 0; j < TOKENS * MK_SUPER; j++) {
                int column = j % MK_SUPER;
                bool loud = column / MK_STEP == level % 7 + 1 && (j / MK_SUPER + level) % 4 == 0;
                s.x[j] =
                    (float)(column % MK_STEP == 0 ? 127
                                                  : loud * (j / MK_SUPER % 8 < 4 ? level : -level));
            }
            check_subject(&s, options_with(MOEKIT_PRECISION_FAST, 1, NULL));
        }
        mk_pages_free(&s.pages);
    }
}

static void check_step(const float *x, const struct mk_q8 *step) {
    float largest = 0;
    float sums[2] = {0};
    for (int i = 0; i < MK_STEP; i++) largest = fmaxf(largest, fabsf(x[i]));
    for (int i = 0; i < MK_STEP; i++) {
        double gap = fabs((double)step->scale * step->codes[i] - x[i]);
        assert_true(gap <= largest * (0.5001 / 127) || (largest < 1e-35 && step->codes[i] == 0));
        assert_true(step->codes[i] >= -127);
        sums[i / 16] += (float)step->codes[i];
    }
    assert_true(step->sums[0] == sums[0] && step->sums[1] == sums[1] &&
                step->sums[2] == sums[0] + sums[1]);
}

static void activations_round_to_the_nearest_code(void **state) {
    static const float sizes[] = {1, 0, 1e-42F, 1e-30F, 3e4F, 9e37F};
    for (int isa = 0; moekit_isa_name(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, moekit_isa_name(isa), NULL, &failure));
        struct mk_q8 step;
        for (int i = 0; i < 20 * MK_COUNT(sizes); i++) {
            float *x = random_floats(MK_STEP, sizes[i % MK_COUNT(sizes)]);
            kernels.quantize(x, 1, &step);
            check_step(x, &step);
            x[i % MK_STEP] = i % 3 ? NAN : -INFINITY;
            kernels.quantize(x, 1, &step);
            assert_false(isfinite(step.scale));
        }
    }
}

/* Returns the squared error. */
static double check_pairs(const float *x, const struct mk_q8_pairs *pairs) {
    float largest = 0;
    float sums[2] = {0};
    double squares = 0;
    for (int i = 0; i < MK_STEP; i++) largest = fmaxf(largest, fabsf(x[i]));
    for (int i = 0; i < MK_STEP; i++) {
        const int8_t *codes = pairs->step.codes;
        int multiplier = pairs->multipliers[i / 2];
        double gap = fabs(paired_value(pairs, i) - x[i]);
        assert_true(gap <= largest * (0.501 / 127 / 127) * multiplier || largest < 1e-35);
        assert_true(abs(codes[i] + codes[i ^ 1]) <= 128);
        sums[i / 16] += (float)(multiplier * codes[i]);
        squares += gap * gap;
    }
    assert_true(pairs->step.sums[0] == sums[0] && pairs->step.sums[1] == sums[1] &&
                pairs->step.sums[2] == sums[0] + sums[1]);
    return squares;
}

static void pairs_round_more_finely_and_cannot_overflow(void **state) {
    static const float sizes[] = {1, 0, 1e-42F, 1e-30F, 3e4F, 9e37F};
    for (int isa = 0; moekit_isa_name(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, moekit_isa_name(isa), NULL, &failure));
        for (int size = 0; kernels.quantize_pairs && size < MK_COUNT(sizes); size++) {
            struct mk_q8_pairs pairs;
            struct mk_q8 step;
            double paired = 0;
            double plain = 0;
            for (int i = 0; i < 200; i++) {
                float *x = random_floats(MK_STEP, sizes[size]);
                if (i % 4 == 0) x[i % MK_STEP] = x[i % MK_STEP ^ 1] = 3 * sizes[size];
                kernels.quantize_pairs(x, 1, &pairs);
                kernels.quantize(x, 1, &step);
                paired += check_pairs(x, &pairs);
                for (int j = 0; j < MK_STEP; j++)
                    plain += pow((double)step.scale * step.codes[j] - x[j], 2);
                x[i % MK_STEP] = i % 3 ? NAN : -INFINITY;
                kernels.quantize_pairs(x, 1, &pairs);
                assert_false(isfinite(pairs.step.scale));
            }
            assert_true(paired <= plain);
        }
    }
}

static void check_graded(const float *x, int64_t steps, const struct mk_q8_graded *block) {
    for (int64_t i = 0; i < steps; i++, x += MK_STEP) {
        const struct mk_graded_step *step = &block->steps[i];
        double spacing = (double)block->scale * step->grade[0];
        float largest = 0;
        float sums[2] = {0};
        for (int j = 0; j < MK_STEP; j++) {
            assert_true(fabs(spacing * step->codes[j] - x[j]) <= 0.5001 * spacing + 1e-31);
            largest = fmaxf(largest, fabsf(x[j]));
            sums[j / 16] += (float)(step->grade[1] * step->codes[j]);
        }
        assert_true(spacing <= largest / 126.999 + block->scale);
        assert_true(step->sums[0] == sums[0] && step->sums[1] == sums[1] &&
                    step->sums[2] == sums[0] + sums[1]);
    }
}

static void graded_steps_round_as_finely_as_lone_ones(void **state) {
    static const float sizes[] = {1, 0, 1e-42F, 1e-33F, 1e-28F, 3e4F, 9e37F};
    for (int isa = 0; moekit_isa_name(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, moekit_isa_name(isa), NULL, &failure));
        for (int i = 0; kernels.quantize_pairs && i < 40 * MK_COUNT(sizes); i++) {
            struct mk_q8_graded block;
            int64_t steps = 1 + i % MK_SUPER_STEPS;
            float *x = random_floats(steps * MK_STEP, sizes[i % MK_COUNT(sizes)]);
            for (int j = 0; j < steps * MK_STEP; j++) x[j] = ldexpf(x[j], -(j / MK_STEP * i % 20));
            kernels.quantize_graded(x, steps, &block);
            check_graded(x, steps, &block);
            x[i % (steps * MK_STEP)] = i % 3 ? NAN : -INFINITY;
            kernels.quantize_graded(x, steps, &block);
            assert_false(isfinite(block.scale));
        }
    }
}

static void check_gating(const struct mk_kernels *kernels, const struct mk_gating *gating,
                         int64_t count) {
    static const float specials[] = {0, -87, -89, 88, -200, 1e4F, -1e30F, NAN};
    float *gate = random_floats(count, 6);
    float *up = random_floats(count, 6);
    gate[count / 2] = specials[count % MK_COUNT(specials)];
    if (count % 5 == 0) up[0] = NAN;
    float *got = TAKE(float, count);
    float *want = TAKE(float, count);
    kernels->activate(gating, gate, up, count, got);
    mk_activate_reference(gating, gate, up, count, want);
    for (int64_t i = 0; i < count; i++) {
        bool close = fabsf(got[i] - want[i]) <= 4e-6F * fabsf(want[i]) + 1e-30F;
        if (isnan(want[i]) ? !isnan(got[i]) : !close)
            STOP("curve %d of %g and %g: %.9g, not %.9g", gating->curve, gate[i], up[i], got[i],
                 want[i]);
    }
}

static void activation_curves_match_the_reference(void **state) {
    static const struct mk_gating gatings[] = {{MK_CURVE_SILU, 1, 0, INFINITY},
                                               {MK_CURVE_SILU, 1.702F, 1, 7},
                                               {MK_CURVE_SIGMOID, 1, 0, INFINITY},
                                               {MK_CURVE_RELU_SQUARED, 0, 0, INFINITY}};
    for (int isa = 0; moekit_isa_name(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, moekit_isa_name(isa), NULL, &failure));
        for (int i = 0; i < MK_COUNT(gatings); i++)
            for (int64_t count = 1; count <= 40; count++)
                check_gating(&kernels, &gatings[i], count);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_layout_matches_its_decoding),
        TEST(no_size_of_activation_overflows_a_sum),
        TEST(activations_round_to_the_nearest_code),
        TEST(pairs_round_more_finely_and_cannot_overflow),
        TEST(graded_steps_round_as_finely_as_lone_ones),
        TEST(activation_curves_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
