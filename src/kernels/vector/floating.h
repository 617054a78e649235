/* Weights of any layout times f32 activations. For up to MK_GEMV_FLOAT_TOKENS tokens, float weights
 * are multiplied as they are converted to f32. Otherwise a block is converted once into the L1
 * cache, if possible by the first tile. Every way sums a block's even and odd columns separately
 * and in order, so all give the same bits. */
#ifndef MK_KERNELS_VECTOR_FLOATING_H
#define MK_KERNELS_VECTOR_FLOATING_H

#include "kernels/vector/widening.h"

/* The most tokens in a tile that converts. Where a panel is one vector, a full tile has registers
 * to spare for that, and its multiplications hide the conversion and the stores. */
enum { CONVERTING_TOKENS = MK_PARTS == 1 ? (int)MK_FLOAT_TOKENS : (int)MK_GEMV_FLOAT_TOKENS };

enum { AHEAD_BYTES = MK_PARTS == 1 ? (int)MK_AHEAD_BYTES : (int)MK_FLOAT_PREFETCH_BYTES };

/* The compile-time parameters of a loop. */
struct tile {
    enum mk_values kind;
    bool widened;
    bool scaled; /* each weight is multiplied by its scale */
    int tokens;
};

MK_INLINE void multiply_plane(struct tile tile, const struct block *block, const uint8_t *plane,
                              int64_t index, const float **x,
                              mk_floats sums[2][MK_FLOAT_TOKENS][MK_PARTS]) {
    MK_UNROLL
    for (int i = 0; i < PLANE_COLUMNS * MK_PARTS; i++) {
        int column = i / MK_PARTS;
        int part = i % MK_PARTS;
        mk_floats weights = widen_column(tile.kind, plane, column, part);
        if (tile.scaled) weights *= terms_at(block, index)->scales[part];
        if (!tile.widened && tile.tokens > MK_GEMV_FLOAT_TOKENS)
            block->weights[index * PLANE_COLUMNS + column][part] = weights;
        MK_KEEP(weights);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            mk_floats sum = mk_fma_by(weights, x[t], column, sums[column % 2][t][part]);
            MK_KEEP(sum);
            sums[column % 2][t][part] = sum;
        }
    }
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        x[t] += PLANE_COLUMNS;
        MK_KEEP_POINTER(x[t]);
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *given, const void *const *rows,
                             mk_panel_sums *sums) {
    const struct block copy = *given; /* a local copy cannot alias the stores */
    const struct block *block = &copy;
    const float *x[MK_FLOAT_TOKENS];
    mk_floats partial[2][MK_FLOAT_TOKENS][MK_PARTS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        x[t] = (const float *)rows[t] + block->first_kblock * MK_KBLOCK;
        MK_UNROLL
        for (int i = 0; i < 2 * MK_PARTS; i++) partial[i % 2][t][i / 2] = (mk_floats){0};
    }
    int64_t fetched_bytes = tile.widened ? 0 : mk_kblock_bytes(mk_float_bits(tile.kind));
    /* A few tokens are bound by memory. Their loop has a copy for each plane, so that each load
     * instruction moves at a steady stride, which the CPU's own prefetcher follows. */
    int copies = MK_PARTS == 1 && !tile.widened && tile.tokens <= MK_GEMV_FLOAT_TOKENS ? PLANES : 1;
    int64_t first = 0;
    int64_t end = block->kblocks * PLANES;
    do {
        const uint8_t *plane = tile.widened ? (const uint8_t *)block->weights[first * PLANE_COLUMNS]
                                            : plane_at(tile.kind, block, first);
        MK_UNROLL
        for (int i = 0; i < copies; i++, plane += block->plane_stride) {
            MK_UNROLL
            for (int64_t at = 0; at < fetched_bytes; at += MK_LINE)
                __builtin_prefetch(plane + at + AHEAD_BYTES);
            multiply_plane(tile, block, plane, first + i, x, partial);
        }
        first += copies;
    } while (first < end);
    MK_UNROLL
    for (int i = 0; i < tile.tokens * MK_PARTS; i++) {
        int t = i / MK_PARTS;
        int64_t part = i % MK_PARTS;
        float *sum = sums[t] + part * MK_LANES;
        mk_floats both = partial[0][t][part] + partial[1][t][part];
        mk_store_floats(sum, mk_fma(both, given->scales[part], mk_load_floats(sum)));
    }
}

static __attribute__((noinline)) void gemm_widened(const struct block *block, const void *const *x,
                                                   int64_t tokens, mk_panel_sums *sums){
#define WIDENED_TILE(n) multiply_tile((struct tile){MK_FLOAT32, true, false, n}, block, x, sums)
    MK_SWITCH_TILE(tokens, 1, MK_FLOAT_TOKENS, WIDENED_TILE)}

#define PACKED_TILE(n) multiply_tile((struct tile){kind, false, scaled, n}, block, x, sums)
#define DEFINE_CONVERTING(name, values, scales_weights)                                            \
    static __attribute__((noinline)) void name(const struct block *block, const void *const *x,    \
                                               int64_t tokens, mk_panel_sums *sums) {              \
        enum mk_values kind = values;                                                              \
        bool scaled = scales_weights;                                                              \
        MK_SWITCH_TILE(tokens, 1, CONVERTING_TOKENS, PACKED_TILE)                                  \
    }
DEFINE_CONVERTING(multiply_f32, MK_FLOAT32, false)
    DEFINE_CONVERTING(multiply_f16, MK_FLOAT16, false)
        DEFINE_CONVERTING(multiply_bf16, MK_BFLOAT16, false)
            DEFINE_CONVERTING(multiply_fp8, MK_FLOAT8, false)
                DEFINE_CONVERTING(multiply_scaled_fp8, MK_FLOAT8, true)

                    static void convert_and_multiply(enum mk_values kind, const struct block *block,
                                                     const void *const *x, int64_t tokens,
                                                     mk_panel_sums *sums) {
    if (kind == MK_FLOAT32) multiply_f32(block, x, tokens, sums);
    else if (kind == MK_FLOAT16) multiply_f16(block, x, tokens, sums);
    else if (kind == MK_BFLOAT16) multiply_bf16(block, x, tokens, sums);
    else if (block->terms) multiply_scaled_fp8(block, x, tokens, sums);
    else multiply_fp8(block, x, tokens, sums);
}

static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    int64_t done = 0;
    if (mk_is_integer(&w->layout) || (MK_PARTS > 1 && tokens > CONVERTING_TOKENS)) {
        widen_block(&w->layout, block);
    } else {
        done = mk_even_tile(tokens, MK_FLOAT_TOKENS);
        convert_and_multiply(w->layout.values, block, x, done, sums);
    }
    /* The other tiles prefetch what follows the first one's prefetches. */
    int64_t ahead = block->kblocks * mk_kblock_bytes(w->layout.bits);
    if (MK_PARTS == 1 && done) ahead += AHEAD_BYTES;
    struct mk_fetcher fetcher = {block->codes + ahead, 0};
    for (int64_t t = done, count = 0; t < tokens; t += count) {
        count = mk_even_tile(tokens - t, MK_FLOAT_TOKENS);
        mk_fetch_part(&fetcher, w, block->kblocks, count, tokens - done);
        gemm_widened(block, x + t, count, sums + t);
    }
}

#endif
