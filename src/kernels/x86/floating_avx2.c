/* Weights of any layout times f32 activations. Plain floats are multiplied as they are converted to
 * f32. The first tile converts FP8 to f16 in the L1 cache, where the other tiles find it. Weights
 * that each need their own scale are converted once to f32, unless they are FP8 for a few tokens.
 *
 * A block has two partial sums, over the first and the second 16 columns of each K-block. Every
 * path adds them up in column order and then to the total, so all give the same bits. */
#include "kernels/x86/avx2.h"

#include "kernels/vector/activations.h"
#include "kernels/vector/widening.h"

enum { SCALED_TOKENS = 4, TILE_TOKENS = 6 };

/* The bytes of a span of 16 columns, which lie in two planes. */
struct span {
    const uint8_t *codes;
    int64_t plane_stride;
    __m256i *halves; /* FP8 as f16, divided by 256, which its scales make up for */
};

MK_INLINE const uint8_t *plane_of(const struct span *span, int64_t column) {
    return span->codes + column / PLANE_COLUMNS * span->plane_stride;
}

/* A span normally prefetches its own planes a fixed distance ahead. When there are many tiles, each
 * prefetches only a quarter of the next block, so that memory is read steadily and not in
 * bursts. */
enum { ALL_QUARTERS = -1 };

/* A tile's place among those of its block. */
struct turn {
    bool first;
    int64_t quarter;
};

MK_INLINE void prefetch_span(enum mk_values kind, const struct span *span, int64_t quarter) {
    int64_t bytes = mk_kblock_bytes(mk_float_bits(kind));
    MK_UNROLL
    for (int plane = 0; plane < 2; plane++) {
        const uint8_t *codes = span->codes + plane * span->plane_stride;
        if (quarter == ALL_QUARTERS) {
            MK_UNROLL
            for (int64_t line = 0; line < bytes; line += MK_LINE)
                __builtin_prefetch(codes + MK_FLOAT_PREFETCH_BYTES + line);
        } else {
            MK_UNROLL
            for (int64_t line = 0; line < bytes / 4; line += MK_LINE)
                __builtin_prefetch(codes + BLOCK_KBLOCKS * bytes + quarter * (bytes / 4) + line);
        }
    }
}

MK_INLINE void fetch_span(enum mk_values kind, const struct block *block, int64_t kblock,
                          int64_t index, struct turn turn, struct span *span) {
    span->codes = block->codes + kblock * mk_kblock_bytes(mk_float_bits(kind)) +
                  2 * index * block->plane_stride;
    span->plane_stride = block->plane_stride;
    span->halves = (__m256i *)block->weights + (2 * kblock + index) * SPAN;
    prefetch_span(kind, span, turn.quarter);
    if (kind != MK_FLOAT8 || !turn.first) return;
    MK_UNROLL
    for (int64_t column = 0; column < SPAN; column++) {
        __m256i pairs =
            mk_load_vector(plane_of(span, column) + column % PLANE_COLUMNS / 2 * MK_VECTOR_BYTES);
        __m256i words = column % 2 ? pairs : _mm256_slli_epi16(pairs, 8);
        span->halves[column] = _mm256_srai_epi16(words, 1) & _mm256_set1_epi16((short)0xBF80);
    }
    /* f16 converts faster from memory than from registers. */
    __asm__("" : "+m"(*(__m256i(*)[SPAN])span->halves));
}

MK_INLINE mk_floats widen_half(enum mk_values kind, const struct span *span, int64_t column,
                               int64_t half) {
    if (kind != MK_FLOAT8)
        return widen_column(kind, plane_of(span, column), column % PLANE_COLUMNS, half);
    return widen_column(MK_FLOAT16, (const uint8_t *)span->halves, column, half);
}

/* The compile-time parameters of a loop. */
struct tile {
    enum mk_values kind;
    bool widened;
    bool scaled; /* each weight is multiplied by its scale */
    int tokens;
    int spans; /* how many are multiplied at once */
};

typedef __m256 partial_sums[TILE_TOKENS][2];

MK_INLINE void multiply_column(struct tile tile, __m256 weights[2], const float *const *x,
                               int64_t column, partial_sums partial) {
    MK_KEEP(weights[0]);
    MK_KEEP(weights[1]);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        __m256 value = _mm256_set1_ps(x[t][column]);
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            partial[t][half] = _mm256_fmadd_ps(weights[half], value, partial[t][half]);
            MK_KEEP(partial[t][half]);
        }
    }
}

MK_INLINE void multiply_kblock(struct tile tile, const struct block *block, int64_t kblock,
                               int64_t first_span, struct turn turn, const float *const *x,
                               partial_sums *partial) {
    struct span spans[2];
    MK_UNROLL
    for (int i = 0; i < tile.spans; i++)
        if (!tile.widened) fetch_span(tile.kind, block, kblock, first_span + i, turn, &spans[i]);
    MK_UNROLL
    for (int64_t column = 0; column < SPAN; column++) {
        MK_UNROLL
        for (int64_t span = 0; span < tile.spans; span++) {
            __m256 weights[2];
            int64_t index = 2 * kblock + first_span + span;
            MK_UNROLL
            for (int64_t half = 0; half < 2; half++) {
                weights[half] = tile.widened ? block->weights[index * SPAN + column][half]
                                             : widen_half(tile.kind, &spans[span], column, half);
                if (tile.scaled) weights[half] *= block->terms[index].scales[half];
            }
            multiply_column(tile, weights, x, span * SPAN + column, partial[span]);
        }
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *given, struct turn turn,
                             const void *const *rows, mk_panel_sums *sums) {
    const struct block copy = *given; /* a local copy cannot alias the stores */
    const struct block *block = &copy;
    for (int64_t span = 0; span < 2; span += tile.spans) {
        const float *x[TILE_TOKENS];
        partial_sums partial[2];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            x[t] = (const float *)rows[t] + block->first_kblock * MK_KBLOCK + span * SPAN;
            partial[0][t][0] = partial[0][t][1] = partial[1][t][0] = partial[1][t][1] =
                _mm256_setzero_ps();
        }
        for (int64_t kblock = 0; kblock < block->kblocks; kblock++) {
            multiply_kblock(tile, block, kblock, span, turn, x, partial);
            MK_UNROLL
            for (int t = 0; t < tile.tokens; t++) x[t] += MK_KBLOCK;
        }
        MK_KEEP_POINTER(sums);
        MK_UNROLL
        for (int64_t i = 0; i < (int64_t)2 * tile.tokens; i++) {
            float *place = sums[i / 2] + i % 2 * 8;
            __m256 sum = _mm256_load_ps(place);
            MK_UNROLL
            for (int j = 0; j < tile.spans; j++)
                sum = mk_fma(partial[j][i / 2][i % 2], given->scales[i % 2], sum);
            _mm256_store_ps(place, sum);
        }
    }
}

MK_INLINE void multiply_tiles(enum mk_values kind, bool widened, bool scaled,
                              const struct block *block, const void *const *x, int64_t tokens,
                              mk_panel_sums *sums) {
    int64_t tiles = mk_ceil_div(tokens, TILE_TOKENS);
    for (int64_t i = 0, t = 0, count = 0; i < tiles; i++, t += count) {
        count = (uint32_t)(tokens - t) / (uint32_t)(tiles - i); /* divides the tokens evenly */
        int64_t quarter = tiles < 3 ? ALL_QUARTERS : mk_min(i, 3);
        /* A few tokens have too few independent sums to hide an addition's latency, so they take
         * two spans at once. */
#define TILE(n, spans, quarter)                                                                    \
    multiply_tile((struct tile){kind, widened, scaled, n, spans}, block,                           \
                  (struct turn){i == 0, quarter}, x + t, sums + t)
        if (count == 1) TILE(1, 2, ALL_QUARTERS);
        if (count == 2) TILE(2, 2, ALL_QUARTERS);
        if (count == 3) TILE(3, kind == MK_FLOAT8 ? 1 : 2, ALL_QUARTERS);
        if (count == 4) TILE(4, 1, ALL_QUARTERS);
        if (!scaled && count == 5) TILE(5, 1, quarter);
        if (!scaled && count == 6) TILE(6, 1, quarter);
    }
}

static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    enum mk_values kind = w->layout.values;
    if (mk_is_integer(&w->layout) || (block->terms && tokens > SCALED_TOKENS)) {
        widen_block(&w->layout, block);
        multiply_tiles(MK_FLOAT32, true, false, block, x, tokens, sums);
    } else if (kind == MK_FLOAT32) multiply_tiles(MK_FLOAT32, false, false, block, x, tokens, sums);
    else if (kind == MK_FLOAT16) multiply_tiles(MK_FLOAT16, false, false, block, x, tokens, sums);
    else if (kind == MK_BFLOAT16) multiply_tiles(MK_BFLOAT16, false, false, block, x, tokens, sums);
    else if (block->terms) multiply_tiles(MK_FLOAT8, false, true, block, x, tokens, sums);
    else multiply_tiles(MK_FLOAT8, false, false, block, x, tokens, sums);
}

void mk_kernels_init_avx2(struct mk_kernels *kernels) {
    kernels->floating = (struct mk_cpu_kernel){multiply_floating, TILE_TOKENS, MK_FORM_FLOATS,
                                               .probe = probe_floats};
    kernels->accumulate = accumulate;
    kernels->activate = activate;
    kernels->norm = mk_norm_avx2;
    kernels->training.widen = widen_run;
    kernels->training.differentiate = differentiate;
    mk_training_kernels_avx2(&kernels->training);
    kernels->expand = mk_expand_avx2;
}
