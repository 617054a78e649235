/* Weights of any layout times f32 activations. Plain floats are multiplied as they are widened, and
 * so is FP8 for a few tokens. Otherwise a block is widened once into the first-level cache.
 *
 * A block has two partial sums: of the first span of each step, and of the second. Every way adds
 * them up in column order and then to the total, so the bits are the same. */
#include "kernels/x86/avx2.h"

enum { FP8_TOKENS = 4, TILE_TOKENS = 6, SPAN = 16, BLOCK_STEPS = 4 };

struct block {
    const uint8_t *codes;
    int64_t plane_stride;
    const struct mk_terms *terms;
    int64_t first_step, steps;
    __m256 (*weights)[MK_STEP][2]; /* by step */
};

/* A span's bytes, which lie in two planes, ready to be widened. */
struct span {
    const uint8_t *codes;
    int64_t plane_stride;
    const struct mk_terms *terms;
    __m256i halves[SPAN]; /* FP8's columns, 256 times too small, which its scales make up for */
};

MK_INLINE const uint8_t *column_bytes(enum mk_values kind, const struct span *span,
                                      int64_t column) {
    int bits = mk_float_bits(kind);
    int64_t lane = mk_lane_columns(kind);
    return span->codes + mk_wide_quad_offset(span->plane_stride, bits, column / MK_QUAD) +
           column % MK_QUAD / lane * lane * MK_PANEL * bits / 8;
}

/* A span fetches its own planes a fixed way ahead. One of many tiles fetches only a quarter of the
 * next block, so that memory is read all the while and not in bursts. */
enum { ALL_QUARTERS = -1 };

MK_INLINE void prefetch_span(enum mk_values kind, const struct span *span, int64_t quarter) {
    int64_t bytes = mk_step_bytes(mk_float_bits(kind));
    MK_UNROLL
    for (int plane = 0; plane < 2; plane++) {
        const uint8_t *codes = span->codes + plane * span->plane_stride;
        if (quarter == ALL_QUARTERS) {
            MK_UNROLL
            for (int64_t line = 0; line < bytes; line += MK_LINE)
                __builtin_prefetch(codes + MK_PREFETCH_BYTES + line);
        } else {
            MK_UNROLL
            for (int64_t line = 0; line < bytes / 4; line += MK_LINE)
                __builtin_prefetch(codes + BLOCK_STEPS * bytes + quarter * (bytes / 4) + line);
        }
    }
}

MK_INLINE void fetch_span(enum mk_values kind, const struct block *block, int64_t step,
                          int64_t index, int64_t quarter, struct span *span) {
    span->codes =
        block->codes + step * mk_step_bytes(mk_float_bits(kind)) + 2 * index * block->plane_stride;
    span->plane_stride = block->plane_stride;
    span->terms = block->terms + 2 * step + index;
    prefetch_span(kind, span, quarter);
    if (kind != MK_FLOAT8) return;
    MK_UNROLL
    for (int column = 0; column < SPAN; column++) {
        __m256i pairs = mk_load_vector(column_bytes(kind, span, column));
        span->halves[column] = mk_e4m3_as_halves(column % 2 ? pairs : _mm256_slli_epi16(pairs, 8));
    }
    __asm__("" : "+m"(span->halves)); /* halves convert faster from memory */
}

MK_INLINE void widen_column(enum mk_values kind, const struct span *span, int64_t column,
                            __m256 weights[2]) {
    const uint8_t *bytes = kind == MK_FLOAT8 ? (const uint8_t *)&span->halves[column]
                                             : column_bytes(kind, span, column);
    MK_UNROLL
    for (int64_t half = 0; half < 2; half++) {
        if (kind == MK_FLOAT32) {
            weights[half] = _mm256_castsi256_ps(mk_load_vector(bytes + half * MK_HALF));
        } else if (kind == MK_BFLOAT16) {
            __m256i pair = mk_load_vector(bytes + half * MK_HALF);
            weights[half] =
                _mm256_castsi256_ps(column % 2 ? _mm256_and_si256(pair, _mm256_set1_epi32(-65536))
                                               : _mm256_slli_epi32(pair, 16));
        } else {
            weights[half] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)bytes + half));
        }
        if (kind == MK_FLOAT8) weights[half] *= span->terms->scales[half];
    }
}

/* The compile-time shape of a loop. */
struct tile {
    enum mk_values kind;
    bool widened;
    int tokens;
    int spans; /* side by side */
};

typedef __m256 partial_sums[TILE_TOKENS][2];

MK_INLINE void multiply_column(struct tile tile, __m256 weights[2], const float *const *x,
                               int64_t column, partial_sums partial) {
    MK_PIN(weights[0]);
    MK_PIN(weights[1]);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        __m256 value = _mm256_set1_ps(x[t][column]);
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            partial[t][half] = _mm256_fmadd_ps(weights[half], value, partial[t][half]);
            MK_PIN(partial[t][half]);
        }
    }
}

MK_INLINE void multiply_step(struct tile tile, const struct block *block, int64_t step,
                             int64_t first_span, int64_t quarter, const float *const *x,
                             partial_sums *partial) {
    struct span spans[2];
    MK_UNROLL
    for (int i = 0; i < tile.spans; i++)
        if (!tile.widened) fetch_span(tile.kind, block, step, first_span + i, quarter, &spans[i]);
    MK_UNROLL
    for (int64_t column = 0; column < SPAN; column++) {
        MK_UNROLL
        for (int64_t span = 0; span < tile.spans; span++) {
            __m256 weights[2];
            if (tile.widened) {
                weights[0] = block->weights[step][(first_span + span) * SPAN + column][0];
                weights[1] = block->weights[step][(first_span + span) * SPAN + column][1];
            } else {
                widen_column(tile.kind, &spans[span], column, weights);
            }
            multiply_column(tile, weights, x, span * SPAN + column, partial[span]);
        }
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *block, int64_t quarter,
                             const void *const *rows, mk_panel_sums *sums) {
    for (int64_t span = 0; span < 2; span += tile.spans) {
        const float *x[TILE_TOKENS];
        partial_sums partial[2];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            x[t] = (const float *)rows[t] + block->first_step * MK_STEP + span * SPAN;
            partial[0][t][0] = partial[0][t][1] = partial[1][t][0] = partial[1][t][1] =
                _mm256_setzero_ps();
        }
        for (int64_t step = 0; step < block->steps; step++) {
            multiply_step(tile, block, step, span, quarter, x, partial);
            MK_UNROLL
            for (int t = 0; t < tile.tokens; t++) x[t] += MK_STEP;
        }
        MK_HIDE_POINTER(sums);
        MK_UNROLL
        for (int64_t i = 0; i < (int64_t)2 * tile.tokens; i++) {
            float *place = sums[i / 2] + i % 2 * 8;
            __m256 sum = partial[0][i / 2][i % 2] + _mm256_load_ps(place);
            if (tile.spans == 2) sum += partial[1][i / 2][i % 2];
            _mm256_store_ps(place, sum);
        }
    }
}

MK_INLINE void multiply_tiles(enum mk_values kind, bool widened, const struct block *block,
                              const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    int64_t tiles = mk_ceil_div(tokens, TILE_TOKENS);
    for (int64_t i = 0, t = 0, count = 0; i < tiles; i++, t += count) {
        count = (uint32_t)(tokens - t) / (uint32_t)(tiles - i); /* even tiles */
        int64_t quarter = tiles < 3 ? ALL_QUARTERS : mk_min(i, 3);
        /* Few tokens make too few chains of sums to hide an addition's latency. */
#define TILE(n, spans, quarter)                                                                    \
    multiply_tile((struct tile){kind, widened, n, spans}, block, quarter, x + t, sums + t)
        if (count == 1) TILE(1, 2, ALL_QUARTERS);
        if (count == 2) TILE(2, 2, ALL_QUARTERS);
        if (count == 3) TILE(3, kind == MK_FLOAT8 ? 1 : 2, ALL_QUARTERS);
        if (count == 4) TILE(4, 1, ALL_QUARTERS);
        if (kind != MK_FLOAT8 && count == 5) TILE(5, 1, quarter);
        if (kind != MK_FLOAT8 && count == 6) TILE(6, 1, quarter);
    }
}

static void multiply_widened(const struct block *block, const void *const *x, int64_t tokens,
                             mk_panel_sums *sums) {
    multiply_tiles(MK_FLOAT32, true, block, x, tokens, sums);
}

MK_INLINE void multiply_floats(enum mk_values kind, struct block *block, const void *const *x,
                               int64_t tokens, mk_panel_sums *sums) {
    if (tokens && (kind != MK_FLOAT8 || tokens <= FP8_TOKENS)) {
        multiply_tiles(kind, false, block, x, tokens, sums);
        return;
    }
    for (int64_t i = 0; i < 2 * block->steps; i++) {
        struct span span;
        fetch_span(kind, block, i / 2, i % 2, ALL_QUARTERS, &span);
        __m256(*weights)[2] = block->weights[i / 2] + i % 2 * SPAN;
        MK_UNROLL
        for (int column = 0; column < SPAN; column++)
            widen_column(kind, &span, column, weights[column]);
    }
    multiply_widened(block, x, tokens, sums);
}

MK_INLINE void widen_integers(int bits, const int8_t *table, struct block *block) {
    __m256i values_by_code = table ? mk_load_table(table) : _mm256_setzero_si256();
    for (int64_t i = 0; i < 2 * block->steps; i++) {
        int64_t step = i / 2;
        int64_t half = i % 2;
        const uint8_t *codes = block->codes + step * mk_step_bytes(bits);
        if (half == 0) mk_prefetch_step(codes, block->plane_stride, bits);
        MK_UNROLL
        for (int quad = 0; quad < MK_QUADS; quad++) {
            const struct mk_terms *terms = &block->terms[2 * step + quad * MK_QUAD / SPAN];
            __m256i values = mk_quad_codes(codes + half * MK_HALF, block->plane_stride, quad, bits);
            if (table) values = _mm256_shuffle_epi8(values_by_code, values);
            MK_UNROLL
            for (int j = 0; j < MK_QUAD; j++) {
                __m256i value = _mm256_srai_epi32(_mm256_slli_epi32(values, 24 - 8 * j), 24);
                block->weights[step][quad * MK_QUAD + j][half] = _mm256_fmadd_ps(
                    _mm256_cvtepi32_ps(value), terms->scales[half], terms->minimums[half]);
            }
        }
    }
}

/* With no tokens it only widens. */
static void multiply_block(const struct mk_layout *layout, struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    switch (layout->values) {
    case MK_FLOAT32: multiply_floats(MK_FLOAT32, block, x, tokens, sums); return;
    case MK_FLOAT16: multiply_floats(MK_FLOAT16, block, x, tokens, sums); return;
    case MK_BFLOAT16: multiply_floats(MK_BFLOAT16, block, x, tokens, sums); return;
    case MK_FLOAT8: multiply_floats(MK_FLOAT8, block, x, tokens, sums); return;
    default: break;
    }
    switch (layout->bits) {
    case 2: widen_integers(2, layout->table, block); break;
    case 3: widen_integers(3, layout->table, block); break;
    case 4: widen_integers(4, layout->table, block); break;
    case 5: widen_integers(5, NULL, block); break;
    case 6: widen_integers(6, NULL, block); break;
    default: widen_integers(8, NULL, block);
    }
    multiply_widened(block, x, tokens, sums);
}

/* For the MK_SUPER columns from `step` on. */
MK_INLINE void load_terms(const struct mk_packed *w, struct mk_scale_cursor *cursor, int64_t step,
                          struct mk_terms *terms) {
    if (w->layout.scaling == MK_SCALE_NONE) return;
    int64_t spans = 2 * mk_min(MK_SUPER_STEPS, w->steps - step);
    mk_next_terms_avx2(&w->layout, cursor, SPAN, spans, terms);
    for (int64_t i = 0; w->layout.values == MK_FLOAT8 && i < 2 * spans; i++)
        terms[i / 2].scales[i % 2] *= 256;
}

void mk_panel_floating_avx2(const struct mk_packed *w, int64_t panel, const void *const *x,
                            int64_t tokens, mk_panel_sums *sums) {
    struct mk_terms terms[MK_SUPER / SPAN];
    __m256 weights[BLOCK_STEPS][MK_STEP][2];
    struct block block = {.plane_stride = w->plane_stride, .weights = weights};
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (int64_t step = 0; step < w->steps; step += BLOCK_STEPS) {
        if (step % MK_SUPER_STEPS == 0) load_terms(w, &cursor, step, terms);
        block.codes = mk_step_codes(w, panel, step);
        block.terms = terms + step % MK_SUPER_STEPS * 2;
        block.first_step = step;
        block.steps = mk_min(BLOCK_STEPS, w->steps - step);
        multiply_block(&w->layout, &block, x, tokens, sums);
    }
}

void mk_widen_avx2(const struct mk_packed *w, int64_t panel, int64_t first, float *out) {
    struct mk_terms terms[MK_SUPER / SPAN];
    struct mk_scale_cursor cursor = mk_scales_from(w, panel, first);
    load_terms(w, &cursor, first, terms);
    struct block block = {mk_step_codes(w, panel, first),           w->plane_stride, terms, first,
                          mk_min(MK_SUPER_STEPS, w->steps - first), (void *)out};
    multiply_block(&w->layout, &block, NULL, 0, NULL);
}
