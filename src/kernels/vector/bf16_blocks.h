/* What the kernels with BF16 dot products share. They multiply BF16 or FP8 weights, which bf16
 * holds exactly, by activations in MK_FORM_BF16. Every product is exact, and the sums are f32.
 *
 * A panel is walked in blocks within which the scale stays the same, so that it multiplies the
 * block's sums and no weight is rounded. A line is one pair of columns of a panel, as bf16. */
#ifndef MK_KERNELS_VECTOR_BF16_BLOCKS_H
#define MK_KERNELS_VECTOR_BF16_BLOCKS_H

#include "kernels/vector/terms.h"

enum { PLANES = 4, KBLOCK_LINES = MK_KBLOCK / 2, PLANE_LINES = KBLOCK_LINES / PLANES };

/* FP8 becomes bf16 divided by 256, which load_terms() makes up for. A normal number's bits are
 * shifted and get this added. Subnormal ones are normal in bf16, and are looked up. */
enum { FP8_SHIFT = 4, FP8_BIAS = 0x3800 };
#define FP8_SUBNORMALS 0, 0x3700, 0x3780, 0x37C0, 0x3800, 0x3820, 0x3840, 0x3860

struct block {
    enum mk_values kind;
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_kblock, kblocks; /* at most a super-block */
    const mk_floats *scales;       /* [MK_PARTS] */
};

MK_INLINE const uint8_t *kblock_at(enum mk_values kind, const struct block *block, int64_t kblock) {
    return block->codes + kblock * mk_kblock_bytes(mk_float_bits(kind));
}

MK_INLINE const uint8_t *line_at(enum mk_values kind, const struct block *block, int64_t kblock,
                                 int64_t line) {
    return kblock_at(kind, block, kblock) + line / PLANE_LINES * block->plane_stride +
           line % PLANE_LINES * MK_LINE * mk_float_bits(kind) / 16;
}

MK_INLINE void prefetch_kblock(enum mk_values kind, const struct block *block, int64_t kblock) {
    MK_UNROLL
    for (int line = 0; line < KBLOCK_LINES; line += 16 / mk_float_bits(kind))
        __builtin_prefetch(line_at(kind, block, kblock, line) + MK_FLOAT_PREFETCH_BYTES);
}

MK_INLINE const uint16_t *block_activations(const struct block *block, const void *row) {
    return (const uint16_t *)row + block->first_kblock * MK_KBLOCK;
}

MK_INLINE void add_scaled(const struct block *block, int64_t part, mk_floats dots, float *sums) {
    float *sum = sums + part * MK_LANES;
    mk_store_floats(sum, mk_fma(dots, block->scales[part], mk_load_floats(sum)));
}

/* Returns the length of a block, which is a power of two. */
MK_INLINE uint32_t kblocks_per_scale(const struct mk_packed *w) {
    uint32_t step = MK_SUPER_KBLOCKS;
    while (w->layout.scaling != MK_SCALE_NONE && !mk_scales_cover(w, (int64_t)step * MK_KBLOCK))
        step /= 2;
    return step;
}

static void pack_bf16(const float *x, int64_t kblocks, void *blocks) {
    uint16_t *restrict halves = blocks;
    for (int64_t i = 0; i < kblocks * MK_KBLOCK; i++) halves[i] = mk_to_bf16(x[i]);
}

#endif
