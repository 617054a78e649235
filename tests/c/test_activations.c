/* Rounding activations, and their curves, on every instruction set. */
#include "kernel_support.h"
#include "kernels/reference.h"

static const float sizes[] = {1, 0, 1e-42F, 1e-30F, 3e4F, 9e37F};

static void check_kblock(const float *x, const struct mk_q8 *kblock) {
    float largest = 0;
    float sums[2] = {0};
    for (int i = 0; i < MK_KBLOCK; i++) largest = fmaxf(largest, fabsf(x[i]));
    for (int i = 0; i < MK_KBLOCK; i++) {
        double gap = fabs((double)kblock->scale * kblock->codes[i] - x[i]);
        assert_true(gap <= largest * (0.5001 / 127) || (largest < 1e-35 && kblock->codes[i] == 0));
        assert_true(kblock->codes[i] >= -127);
        sums[i / 16] += (float)kblock->codes[i];
    }
    assert_true(kblock->sums[0] == sums[0] && kblock->sums[1] == sums[1] &&
                kblock->sums[2] == sums[0] + sums[1]);
}

static void activations_round_to_the_nearest_code(void **state) {
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        struct mk_q8 kblock;
        for (int i = 0; i < 20 * MK_COUNT(sizes); i++) {
            float *x = random_floats(MK_KBLOCK, sizes[i % MK_COUNT(sizes)]);
            kernels.pack[MK_FORM_KBLOCKS](x, 1, &kblock);
            check_kblock(x, &kblock);
            x[i % MK_KBLOCK] = i % 3 ? NAN : -INFINITY;
            kernels.pack[MK_FORM_KBLOCKS](x, 1, &kblock);
            assert_false(isfinite(kblock.scale));
        }
    }
}

static void check_super(const float *x, int64_t kblocks, const struct mk_q8_superblock *block) {
    float largest = 0;
    int sums[MK_SUPERBLOCK / 16] = {0};
    for (int i = 0; i < kblocks * MK_KBLOCK; i++) largest = fmaxf(largest, fabsf(x[i]));
    for (int i = 0; i < MK_SUPERBLOCK; i++) {
        double gap =
            fabs((double)block->scale * block->codes[i] - (i < kblocks * MK_KBLOCK ? x[i] : 0));
        assert_true(gap <= largest * (0.5001 / 127) || (largest < 1e-35 && block->codes[i] == 0));
        sums[i / 16] += block->codes[i];
    }
    for (int i = 0; i < MK_SUPERBLOCK / 16; i++) {
        assert_int_equal(block->sums_by_16[i], sums[i]);
        assert_int_equal(block->sums_by_32[i / 2], sums[i] + sums[i ^ 1]);
    }
}

static void blocks_round_to_the_nearest_code(void **state) {
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        for (int64_t i = 0; i < MK_SUPER_KBLOCKS * MK_COUNT(sizes); i++) {
            int64_t kblocks = i / MK_COUNT(sizes) + 1;
            float *x = random_floats(kblocks * MK_KBLOCK, sizes[i % MK_COUNT(sizes)] / 2);
            struct mk_q8_superblock block;
            memset(&block, 0x55, sizeof block);
            kernels.pack[MK_FORM_SUPERBLOCKS](x, kblocks, &block);
            check_super(x, kblocks, &block);
            x[mk_random_bits(&seed) % (kblocks * MK_KBLOCK)] = i % 3 ? NAN : -INFINITY;
            kernels.pack[MK_FORM_SUPERBLOCKS](x, kblocks, &block);
            assert_false(isfinite(block.scale));
        }
    }
}

/* Returns the squared error. */
static double check_pairs(const float *x, const struct mk_q8_pairs *pairs) {
    float largest = 0;
    float sums[2] = {0};
    double squares = 0;
    for (int i = 0; i < MK_KBLOCK; i++) largest = fmaxf(largest, fabsf(x[i]));
    for (int i = 0; i < MK_KBLOCK; i++) {
        const int8_t *codes = pairs->kblock.codes;
        int multiplier = pairs->multipliers[i / 2];
        double gap = fabs(paired_value(pairs, i) - x[i]);
        assert_true(gap <= largest * (0.501 / 127 / 127) * multiplier || largest < 1e-35);
        assert_true(abs(codes[i] + codes[i ^ 1]) <= 128);
        sums[i / 16] += (float)(multiplier * codes[i]);
        squares += gap * gap;
    }
    assert_true(pairs->kblock.sums[0] == sums[0] && pairs->kblock.sums[1] == sums[1] &&
                pairs->kblock.sums[2] == sums[0] + sums[1]);
    return squares;
}

static void pairs_round_more_finely_and_cannot_overflow(void **state) {
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        for (int size = 0; kernels.pack[MK_FORM_PAIRS] && size < MK_COUNT(sizes); size++) {
            struct mk_q8_pairs pairs;
            struct mk_q8 kblock;
            double paired = 0;
            double plain = 0;
            for (int i = 0; i < 200; i++) {
                float *x = random_floats(MK_KBLOCK, sizes[size]);
                if (i % 4 == 0) x[i % MK_KBLOCK] = x[i % MK_KBLOCK ^ 1] = 3 * sizes[size];
                kernels.pack[MK_FORM_PAIRS](x, 1, &pairs);
                kernels.pack[MK_FORM_KBLOCKS](x, 1, &kblock);
                paired += check_pairs(x, &pairs);
                for (int j = 0; j < MK_KBLOCK; j++)
                    plain += pow((double)kblock.scale * kblock.codes[j] - x[j], 2);
                x[i % MK_KBLOCK] = i % 3 ? NAN : -INFINITY;
                kernels.pack[MK_FORM_PAIRS](x, 1, &pairs);
                assert_false(isfinite(pairs.kblock.scale));
            }
            assert_true(paired <= plain);
        }
    }
}

static void check_subscaled(const float *x, int64_t kblocks, const struct mk_q8_subscaled *block) {
    for (int64_t i = 0; i < kblocks; i++, x += MK_KBLOCK) {
        const struct mk_subscaled_kblock *kblock = &block->kblocks[i];
        double spacing = (double)block->scale * kblock->subscale[0];
        float largest = 0;
        float sums[2] = {0};
        for (int j = 0; j < MK_KBLOCK; j++) {
            assert_true(fabs(spacing * kblock->codes[j] - x[j]) <= 0.5001 * spacing + 1e-31);
            largest = fmaxf(largest, fabsf(x[j]));
            sums[j / 16] += (float)(kblock->subscale[1] * kblock->codes[j]);
        }
        assert_true(spacing <= largest / 126.999 + block->scale);
        assert_true(kblock->sums[0] == sums[0] && kblock->sums[1] == sums[1] &&
                    kblock->sums[2] == sums[0] + sums[1]);
    }
}

static void subscaled_kblocks_round_as_finely_as_lone_ones(void **state) {
    static const float subscaled_sizes[] = {1, 0, 1e-42F, 1e-33F, 1e-28F, 3e4F, 9e37F};
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        for (int i = 0; kernels.pack[MK_FORM_PAIRS] && i < 40 * MK_COUNT(subscaled_sizes); i++) {
            struct mk_q8_subscaled block;
            int64_t kblocks = 1 + i % MK_SUPER_KBLOCKS;
            float *x =
                random_floats(kblocks * MK_KBLOCK, subscaled_sizes[i % MK_COUNT(subscaled_sizes)]);
            for (int j = 0; j < kblocks * MK_KBLOCK; j++)
                x[j] = ldexpf(x[j], -(j / MK_KBLOCK * i % 20));
            kernels.pack[MK_FORM_SUBSCALED](x, kblocks, &block);
            check_subscaled(x, kblocks, &block);
            x[i % (kblocks * MK_KBLOCK)] = i % 3 ? NAN : -INFINITY;
            kernels.pack[MK_FORM_SUBSCALED](x, kblocks, &block);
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
        /* GELU's exponent is a rounded cubic of up to 88, whose error the exponential magnifies. */
        float tolerance = gating->curve == MK_CURVE_GELU ? 3e-5F : 4e-6F;
        bool close = fabsf(got[i] - want[i]) <= tolerance * fabsf(want[i]) + 1e-30F;
        if (isnan(want[i]) ? !isnan(got[i]) : !close)
            STOP("curve %d of %g and %g: %.9g, not %.9g", gating->curve, gate[i], up[i], got[i],
                 want[i]);
    }
}

/* Training's tests hold the portable kernel to the reference. */
static void check_derivative(const struct mk_kernels *kernels, const struct mk_gating *gating,
                             int64_t count) {
    struct mk_kernels portable;
    OK(mk_kernels_init(&portable, "portable", NULL, &failure));
    float *dh = random_floats(count, 1);
    float *got = random_floats(2 * count, 4);
    got[count / 2] = got[count + count / 3] = 7; /* at a limit */
    float *want = memcpy(TAKE(float, 2 * count), got, 2 * count * sizeof(float));
    int64_t up = gating->ungated ? 0 : count;
    kernels->training.differentiate(gating, dh, 0.5F, count, got, got + up);
    portable.training.differentiate(gating, dh, 0.5F, count, want, want + up);
    for (int64_t i = 0; i < 2 * count; i++)
        if (!(fabsf(got[i] - want[i]) <= 2e-5F * (1 + fabsf(want[i]))))
            STOP("derivative %" PRId64 " of curve %d: %.9g, not %.9g", i, gating->curve, got[i],
                 want[i]);
}

static void activation_curves_match_the_reference(void **state) {
    static const struct mk_gating gatings[] = {
        {MK_CURVE_SILU, 1, .limit = INFINITY},
        {MK_CURVE_SILU, 1.702F, 1, .limit = 7},
        {MK_CURVE_SILU, 1, .limit = 3, .limit_after_curve = true},
        {MK_CURVE_SILU, 1, .limit = INFINITY, .gate_cap = 4, .up_cap = 25},
        {MK_CURVE_SIGMOID, 1, .limit = INFINITY},
        {MK_CURVE_RELU_SQUARED, .limit = INFINITY, .ungated = true},
        {MK_CURVE_RELU_SQUARED, .limit = 7},
        {MK_CURVE_RELU, .limit = INFINITY},
        {MK_CURVE_GELU, MK_GELU_SLOPE, .limit = INFINITY},
        {MK_CURVE_GELU, MK_GELU_SLOPE, .limit = 7, .ungated = true},
    };
    for (int isa = 0; isa_under_test(isa); isa++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, isa_under_test(isa), NULL, &failure));
        for (int i = 0; i < MK_COUNT(gatings); i++)
            for (int64_t count = 1; count <= 40; count++) {
                check_gating(&kernels, &gatings[i], count);
                if (gatings[i].curve != MK_CURVE_SIGMOID)
                    check_derivative(&kernels, &gatings[i], count);
            }
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        TEST(activations_round_to_the_nearest_code),
        TEST(blocks_round_to_the_nearest_code),
        TEST(pairs_round_more_finely_and_cannot_overflow),
        TEST(subscaled_kblocks_round_as_finely_as_lone_ones),
        TEST(activation_curves_match_the_reference),
    };
    choose_isas(count, arguments);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
