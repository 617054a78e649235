/* The table of kernels, and the int8 forms of activations that they read. format/packed.h describes
 * the weights and defines panel, K-block, super-block and quad.
 *
 * Kernels never allocate, start threads or keep state. Each fixes the order of its sums, so a
 * token's result does not depend on the other tokens of a call. */
#ifndef MK_KERNELS_KERNELS_H
#define MK_KERNELS_KERNELS_H

#include "base/error.h"
#include "kernels/norm.h"
#include "kernels/training.h"
#include <float.h>

enum { MK_MAX_TOKENS = 48 }; /* in one call of a panel kernel */

/* One K-block of a token's activations: value = scale * code. */
struct mk_q8 {
    int8_t codes[MK_KBLOCK];
    float scale;
    float sums[3]; /* of the first 16 codes, of the last 16, and of all */
};

/* A K-block for AVX2's `vpmaddubsw`, which adds two byte products in 16 bits and would overflow on
 * weights that fill a byte. Each pair of codes has its own multiplier, chosen so that the pair's
 * codes sum to at most 128 in magnitude: value = scale * multiplier * code. This also rounds more
 * finely than struct mk_q8 does. */
struct mk_q8_pairs {
    struct mk_q8 kblock; /* its sums are of multiplier * code */
    int16_t multipliers[MK_KBLOCK / 2];
};

enum { MK_SUPER_KBLOCKS = MK_SUPERBLOCK / MK_KBLOCK };

/* One super-block of activations with a single scale. Weights with two levels of scales use this
 * form, because their sums can then stay integers until the end of the super-block. */
struct mk_q8_superblock {
    _Alignas(MK_CACHE_LINE) int8_t codes[MK_SUPERBLOCK];
    int16_t sums_by_16[MK_SUPERBLOCK / 16], sums_by_32[MK_SUPERBLOCK / 32];

    /* Bounds on the activations for chains of 2, 4 and 8 quads. The positive codes that go into any
     * one 16-bit sum add up to at most this, and so do the negative ones. That is usually far below
     * the worst case, which lets a kernel use a longer chain. */
    int16_t peaks[3];
    float scale;
};

/* A super-block whose K-blocks each have their own scale, as in struct mk_q8, but stored as an
 * integer multiple of the super-block's: value = scale * subscale * code. `vpmaddwd` widens the
 * 16-bit sums to 32 bits, and multiplies by the subscale as it does. */
struct mk_q8_subscaled {
    int16_t peaks[3]; /* as in struct mk_q8_superblock */
    float scale;
    _Alignas(16) struct mk_subscaled_kblock {
        int8_t codes[MK_KBLOCK];
        int16_t subscale[2]; /* stored twice, to fill a 32-bit lane */
        float sums[3];       /* of subscale * code */
    } kblocks[MK_SUPER_KBLOCKS];
};

enum { MK_MAX_SUBSCALE = 1 << 14 }; /* this keeps a K-block's sum within 32 bits */

/* A K-block whose largest magnitude is below this is treated as zeros, because the inverse of its
 * scale would not be finite. */
#define MK_LEAST_ACTIVATION (FLT_MIN * 128)

typedef float mk_panel_sums[MK_PANEL];

/* sums[t] = one panel of `w` times x[t], without the factor and the bias. Each x[t] covers
 * `w->kblocks` K-blocks, as floats or in the form that mk_form_for() gives. `sums` is aligned to a
 * cache line. */
typedef void mk_panel_kernel(const struct mk_packed *w, int64_t panel, const void *const *x,
                             int64_t tokens, mk_panel_sums *sums);

enum mk_curve {
    MK_CURVE_SILU,         /* g * sigmoid(slope * g) * (u + shift) */
    MK_CURVE_SIGMOID,      /* sigmoid(slope * g) * (u + shift) */
    MK_CURVE_RELU_SQUARED, /* max(u, 0)^2 */
};

struct mk_gating {
    enum mk_curve curve;
    float slope, shift;
    float limit; /* first g = min(g, limit) and u = clamp(u, -limit, limit); may be infinite */
};

struct mk_kernels {
    mk_panel_kernel *integer[MK_VARIANT_COUNT]; /* int8 activations */
    mk_panel_kernel *floating;                  /* f32 activations, any layout */

    /* Quantises K-blocks. One that has a NaN or an infinity gets a scale that is not finite. */
    void (*quantize)(const float *x, int64_t kblocks, struct mk_q8 *out);

    /* The same for one super-block of up to MK_SUPER_KBLOCKS K-blocks. The rest of it becomes
     * zeros. */
    void (*quantize_superblock)(const float *x, int64_t kblocks, struct mk_q8_superblock *out);

    /* These are NULL unless the integer kernels sum in 16 bits, which is when they need these
     * forms. */
    void (*quantize_pairs)(const float *x, int64_t kblocks, struct mk_q8_pairs *out);
    void (*quantize_subscaled)(const float *x, int64_t kblocks, struct mk_q8_subscaled *out);

    /* totals[rows[t]] += weights[t] * sums[t], without a fused multiply-add. If `weights` is NULL,
     * they are all 1. */
    void (*accumulate)(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals);

    /* NaN passes through. `h` may be `gate` or `up`. */
    void (*activate)(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h);

    struct mk_training_kernels training;
    struct mk_norm_kernels norm;
};

/* The int8 forms of activations. The first two are quantised per K-block, and the others per
 * super-block. */
enum mk_form { MK_FORM_KBLOCKS, MK_FORM_PAIRS, MK_FORM_SUPERBLOCKS, MK_FORM_SUBSCALED, MK_FORMS };

static inline enum mk_form mk_form_for(const struct mk_kernels *kernels,
                                       const struct mk_layout *layout) {
    if (layout->values == MK_SIGNED && kernels->quantize_pairs) return MK_FORM_PAIRS;
    if (mk_is_two_level(layout)) return MK_FORM_SUPERBLOCKS;
    return kernels->quantize_pairs ? MK_FORM_SUBSCALED : MK_FORM_KBLOCKS;
}

/* Fills the whole table, starting from the portable kernels and overriding those that `isa` does
 * better. An `isa` of NULL is the best that this machine has. `chosen` may be NULL. */
moekit_status mk_kernels_init(struct mk_kernels *kernels, const char *isa, const char **chosen,
                              moekit_error *error);

void mk_kernels_init_portable(struct mk_kernels *kernels);
void mk_kernels_init_avx2(struct mk_kernels *kernels);
void mk_kernels_init_avx512(struct mk_kernels *kernels);
void mk_kernels_init_neon(struct mk_kernels *kernels);
mk_panel_kernel mk_panel_integer_avx_vnni, mk_panel_integer_avx512;
mk_panel_kernel mk_panel_integer_neon, mk_panel_integer_i8mm;

#endif
