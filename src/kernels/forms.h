/* The forms in which kernels read activations. A token's row is a run of blocks of one form. */
#ifndef MK_KERNELS_FORMS_H
#define MK_KERNELS_FORMS_H

#include "format/packed.h"
#include <float.h>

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

/* A K-block of floats as sums of two bf16 numbers, which keep at least 16 of their 24 bits. */
struct mk_split_bf16 {
    uint16_t high[MK_KBLOCK], low[MK_KBLOCK];
};

/* A K-block whose largest magnitude is below this is treated as zeros, because the inverse of its
 * scale would not be finite. */
#define MK_LEAST_ACTIVATION (FLT_MIN * 128)

enum mk_form {
    MK_FORM_FLOATS = -1, /* plain f32, which needs no packer */
    MK_FORM_KBLOCKS,     /* struct mk_q8 */
    MK_FORM_PAIRS,       /* struct mk_q8_pairs */
    MK_FORM_SUPERBLOCKS, /* struct mk_q8_superblock */
    MK_FORM_SUBSCALED,   /* struct mk_q8_subscaled */
    MK_FORM_BF16,        /* each value rounded to nearest even */
    MK_FORM_SPLIT_BF16,  /* struct mk_split_bf16 */
    MK_FORMS
};

/* A block covers one K-block or one super-block, and takes no more bytes than their floats. */
struct mk_form_block {
    int64_t kblocks, bytes;
};

extern const struct mk_form_block mk_form_blocks[MK_FORMS];

/* Packs `kblocks` K-blocks of floats. A form of super-blocks takes one block in a call, and fills
 * what is left of it with zeros. An int8 block with a NaN or an infinity gets a scale that is not
 * finite. */
typedef void mk_packer(const float *x, int64_t kblocks, void *blocks);

#endif
