#include "base/vectors.h"
#include "kernels/portable/portable.h"

/* Rounds `count` values, a multiple of 16, and sums each 16 codes. Returns the scale. */
static float round_block(const float *x, int64_t count, int8_t *codes, int16_t *sums) {
    /* As integers, magnitudes keep their order and NaN is the largest. */
    uint32_t largest_bits = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = mk_to_bits(x[i]) & INT32_MAX;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest = mk_from_bits(largest_bits);
    bool usable = isfinite(largest) && largest >= MK_LEAST_ACTIVATION;
    float inverse = usable ? INT8_MAX / largest : 0;
    for (int64_t i = 0; usable && i < count; i++) {
        codes[i] = (int8_t)lrintf(x[i] * inverse);
        sums[i / 16] = (int16_t)(sums[i / 16] + codes[i]);
    }
    return largest / INT8_MAX;
}

static void quantize(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8 *out = blocks;
    for (; kblocks > 0; kblocks--, x += MK_KBLOCK, out++) {
        int16_t sums[2] = {0};
        *out = (struct mk_q8){0};
        out->scale = round_block(x, MK_KBLOCK, out->codes, sums);
        out->sums[0] = sums[0];
        out->sums[1] = sums[1];
        out->sums[2] = out->sums[0] + out->sums[1];
    }
}

static void quantize_superblock(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8_superblock *out = blocks;
    *out = (struct mk_q8_superblock){.peaks = {4 * INT8_MAX, 8 * INT8_MAX, 16 * INT8_MAX}};
    out->scale = round_block(x, kblocks * MK_KBLOCK, out->codes, out->sums_by_16);
    for (int64_t i = 0; i < kblocks; i++)
        out->sums_by_32[i] = (int16_t)(out->sums_by_16[2 * i] + out->sums_by_16[2 * i + 1]);
}

static void accumulate(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals) {
    for (int64_t t = 0; t < tokens; t++)
        mk_add_scaled(totals[rows[t]], weights ? weights[t] : 1, sums[t], MK_PANEL);
}

void mk_kernels_init_portable(struct mk_kernels *kernels) {
    *kernels =
        (struct mk_kernels){.floating = {mk_panel_floating_portable, 1, .form = MK_FORM_FLOATS},
                            .pack[MK_FORM_KBLOCKS] = quantize,
                            .pack[MK_FORM_SUPERBLOCKS] = quantize_superblock,
                            .accumulate = accumulate,
                            .activate = mk_activate_portable};
    mk_set_dot_kernels(kernels, (struct mk_cpu_kernel){mk_panel_integer_portable, .tile = 1});
    mk_training_kernels_portable(&kernels->training);
    kernels->norm = mk_norm_portable;
    kernels->expand = mk_expand_portable;
}
