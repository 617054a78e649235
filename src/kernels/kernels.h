/* Kernels never allocate, schedule or keep state. Each fixes the order of its sums, so a token's
 * result does not depend on the tokens beside it. */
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
    float sums[3]; /* of the codes: the first 16, the last 16, all */
};

/* For instructions that add two byte products in 16 bits, which weights that fill a byte would
 * overflow. Each pair of codes has a multiplier of its own, and adds up to 128 at most either way:
 * value = scale * multiplier * code. That rounds more finely than struct mk_q8 does. */
struct mk_q8_pairs {
    struct mk_q8 kblock; /* its sums are of multiplier * code */
    int16_t multipliers[MK_KBLOCK / 2];
};

enum { MK_SUPER_KBLOCKS = MK_SUPERBLOCK / MK_KBLOCK };

/* The same for MK_SUPERBLOCK columns. Sharing a scale with all the groups of a two-level weight
 * block lets their sums stay integers to its end. */
struct mk_q8_superblock {
    _Alignas(MK_CACHE_LINE) int8_t codes[MK_SUPERBLOCK];
    int16_t sums_by_16[MK_SUPERBLOCK / 16], sums_by_32[MK_SUPERBLOCK / 32];

    /* For chains of 2, 4 and 8 quads: no 16-bit sum meets positive codes, or negative ones, that
     * add up to more than this. Usually it is far below the worst case, which allows a longer
     * chain. */
    int16_t peaks[3];
    float scale;
};

/* MK_SUPERBLOCK columns whose K-blocks each have a scale of their own, as in struct mk_q8, but as a
 * whole multiple of the block's: value = scale * subscale * code. The instruction that widens
 * 16-bit sums applies the subscale at no cost. */
struct mk_q8_subscaled {
    int16_t peaks[3]; /* as above */
    float scale;
    _Alignas(16) struct mk_subscaled_kblock {
        int8_t codes[MK_KBLOCK];
        int16_t subscale[2]; /* twice */
        float sums[3];       /* of subscale * code */
    } kblocks[MK_SUPER_KBLOCKS];
};

enum { MK_MAX_SUBSCALE = 1 << 14 }; /* which leaves a K-block's sum within 32 bits */

/* A K-block below this has no scale whose inverse is finite, and is taken as zero. */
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

    /* A K-block with a value that is not finite gets a scale that is not. */
    void (*quantize)(const float *x, int64_t kblocks, struct mk_q8 *out);

    /* The same for one block, of up to MK_SUPER_KBLOCKS K-blocks. The rest of it becomes zeros. */
    void (*quantize_superblock)(const float *x, int64_t kblocks, struct mk_q8_superblock *out);

    /* NULL unless the integer kernels sum in 16 bits, and so take these two forms. */
    void (*quantize_pairs)(const float *x, int64_t kblocks, struct mk_q8_pairs *out);
    void (*quantize_subscaled)(const float *x, int64_t kblocks, struct mk_q8_subscaled *out);

    /* totals[rows[t]] += weights[t] * sums[t], rounding the product. NULL weights are 1. */
    void (*accumulate)(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals);

    /* NaN passes through. `h` may be `gate` or `up`. */
    void (*activate)(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h);

    struct mk_training_kernels training;
    struct mk_norm_kernels norm;
};

/* The forms of int8 activations: the first two go by K-blocks, the others by MK_SUPERBLOCK columns.
 */
enum mk_form { MK_FORM_KBLOCKS, MK_FORM_PAIRS, MK_FORM_SUPERBLOCKS, MK_FORM_SUBSCALED, MK_FORMS };

static inline enum mk_form mk_form_for(const struct mk_kernels *kernels,
                                       const struct mk_layout *layout) {
    if (layout->values == MK_SIGNED && kernels->quantize_pairs) return MK_FORM_PAIRS;
    if (mk_is_two_level(layout)) return MK_FORM_SUPERBLOCKS;
    return kernels->quantize_pairs ? MK_FORM_SUBSCALED : MK_FORM_KBLOCKS;
}

/* Fills every slot: `isa` overrides what it does better than the levels it builds on. NULL is the
 * best that this machine has. `chosen` may be NULL. */
moekit_status mk_kernels_init(struct mk_kernels *kernels, const char *isa, const char **chosen,
                              moekit_error *error);

void mk_kernels_init_portable(struct mk_kernels *kernels);
void mk_kernels_init_avx2(struct mk_kernels *kernels);
void mk_kernels_init_avx512(struct mk_kernels *kernels);
void mk_kernels_init_neon(struct mk_kernels *kernels);
mk_panel_kernel mk_panel_integer_avx_vnni, mk_panel_integer_avx512;
mk_panel_kernel mk_panel_integer_neon, mk_panel_integer_i8mm;

#endif
