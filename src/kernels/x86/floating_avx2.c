/* Weights of any layout times f32 activations. A few tokens multiply float weights as they are
 * widened; otherwise a block is widened once into the first-level cache. Either way a span's
 * products are summed in column order and then added to the total, so the bits are the same. */
#include "kernels/x86/avx2.h"

enum { DIRECT_TOKENS = 4, TILE_TOKENS = 6, SPAN = 16, BLOCK_STEPS = 4 };

struct block {
    const uint8_t *codes;
    int64_t plane_stride;
    const struct mk_terms *terms;
    int64_t first_step, steps;
    __m256 (*weights)[MK_STEP][2]; /* by step */
};

/* A step's bytes, ready to be widened. */
struct step {
    const uint8_t *codes;
    int64_t plane_stride;
    const struct mk_terms *terms;
    __m256i halves[MK_STEP]; /* FP8's columns, 256 times too small, which its scales make up for */
};

MK_INLINE const uint8_t *column_bytes(enum mk_values kind, const struct step *step,
                                      int64_t column) {
    int bits = mk_float_bits(kind);
    int64_t lane = mk_lane_columns(kind);
    return step->codes + mk_wide_quad_offset(step->plane_stride, bits, column / MK_QUAD) +
           column % MK_QUAD / lane * lane * MK_PANEL * bits / 8;
}

MK_INLINE void fetch_step(enum mk_values kind, const struct block *block, int64_t index,
                          struct step *step) {
    step->codes = block->codes + index * mk_step_bytes(mk_float_bits(kind));
    step->plane_stride = block->plane_stride;
    step->terms = block->terms + 2 * index;
    mk_prefetch_step(step->codes, step->plane_stride, mk_float_bits(kind));
    if (kind != MK_FLOAT8) return;
    MK_UNROLL
    for (int column = 0; column < MK_STEP; column++) {
        __m256i pairs = mk_load_vector(column_bytes(kind, step, column));
        step->halves[column] = mk_e4m3_as_halves(column % 2 ? pairs : _mm256_slli_epi16(pairs, 8));
    }
    __asm__("" : "+m"(step->halves)); /* halves convert faster from memory */
}

MK_INLINE void widen_column(enum mk_values kind, const struct step *step, int64_t column,
                            __m256 weights[2]) {
    const uint8_t *bytes = kind == MK_FLOAT8 ? (const uint8_t *)&step->halves[column]
                                             : column_bytes(kind, step, column);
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
        if (kind == MK_FLOAT8) weights[half] *= step->terms[column / SPAN].scales[half];
    }
}

/* The compile-time shape of a loop. */
struct tile {
    enum mk_values kind;
    bool widened;
    int tokens;
};

/* `spans` spans of a step from `first` on, side by side. */
MK_INLINE void multiply_spans(struct tile tile, const struct block *block, int64_t step,
                              const struct step *fetched, int first, int spans,
                              const float *const *x, mk_panel_sums *sums) {
    __m256 partial[2][TILE_TOKENS][2];
    MK_UNROLL
    for (int i = 0; i < SPAN * spans; i++) {
        int column = (first + i % spans) * SPAN + i / spans;
        __m256 weights[2];
        if (tile.widened) memcpy(weights, block->weights[step][column], sizeof weights);
        else widen_column(tile.kind, fetched, column, weights);
        MK_PIN(weights[0]);
        MK_PIN(weights[1]);
        MK_UNROLL
        for (int j = 0; j < 2 * tile.tokens; j++) {
            __m256 value = _mm256_set1_ps(x[j / 2][step * MK_STEP + column]);
            __m256 *sum = &partial[i % spans][j / 2][j % 2];
            *sum = i < spans ? _mm256_mul_ps(weights[j % 2], value)
                             : _mm256_fmadd_ps(weights[j % 2], value, *sum);
            MK_PIN(*sum);
        }
    }
    MK_UNROLL
    for (int64_t i = 0; i < (int64_t)2 * tile.tokens; i++) {
        float *place = sums[i / 2] + i % 2 * 8;
        __m256 sum = _mm256_load_ps(place);
        MK_UNROLL
        for (int span = 0; span < spans; span++)
            sum = _mm256_add_ps(partial[span][i / 2][i % 2], sum);
        _mm256_store_ps(place, sum);
    }
}

MK_INLINE void multiply_tile(struct tile tile, const struct block *block, const void *const *rows,
                             mk_panel_sums *sums) {
    const float *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        x[t] = (const float *)rows[t] + block->first_step * MK_STEP;
    for (int64_t step = 0; step < block->steps; step++) {
        struct step fetched;
        if (!tile.widened) fetch_step(tile.kind, block, step, &fetched);
        /* Few tokens make too few chains of sums to hide an addition's latency. */
        int spans = tile.tokens <= 2 ? 2 : 1;
        MK_UNROLL
        for (int first = 0; first < 2; first += spans)
            multiply_spans(tile, block, step, &fetched, first, spans, x, sums);
    }
}

static void multiply_widened(const struct block *block, const void *const *x, int64_t tokens,
                             mk_panel_sums *sums) {
    for (int64_t t = 0, count = 0; t < tokens; t += count) {
        count = mk_ceil_div(tokens - t, mk_ceil_div(tokens - t, TILE_TOKENS)); /* even tiles */
        if (count == 1) multiply_tile((struct tile){MK_FLOAT32, true, 1}, block, x + t, sums + t);
        if (count == 2) multiply_tile((struct tile){MK_FLOAT32, true, 2}, block, x + t, sums + t);
        if (count == 3) multiply_tile((struct tile){MK_FLOAT32, true, 3}, block, x + t, sums + t);
        if (count == 4) multiply_tile((struct tile){MK_FLOAT32, true, 4}, block, x + t, sums + t);
        if (count == 5) multiply_tile((struct tile){MK_FLOAT32, true, 5}, block, x + t, sums + t);
        if (count == 6) multiply_tile((struct tile){MK_FLOAT32, true, 6}, block, x + t, sums + t);
    }
}

MK_INLINE void multiply_floats(enum mk_values kind, struct block *block, const void *const *x,
                               int64_t tokens, mk_panel_sums *sums) {
    if (tokens == 1) multiply_tile((struct tile){kind, false, 1}, block, x, sums);
    if (tokens == 2) multiply_tile((struct tile){kind, false, 2}, block, x, sums);
    if (tokens == 3) multiply_tile((struct tile){kind, false, 3}, block, x, sums);
    if (tokens == 4) multiply_tile((struct tile){kind, false, 4}, block, x, sums);
    if (tokens && tokens <= DIRECT_TOKENS) return;
    for (int64_t step = 0; step < block->steps; step++) {
        struct step fetched;
        fetch_step(kind, block, step, &fetched);
        MK_UNROLL
        for (int column = 0; column < MK_STEP; column++)
            widen_column(kind, &fetched, column, block->weights[step][column]);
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
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    struct mk_scale_place place = mk_group_place(&w->layout, first * MK_STEP / w->layout.group);
    cursor.record += mk_is_two_level(&w->layout) ? place.supers : place.scales;
    cursor.columns_left -= first * MK_STEP % w->layout.group;
    load_terms(w, &cursor, first, terms);
    struct block block = {mk_step_codes(w, panel, first),           w->plane_stride, terms, first,
                          mk_min(MK_SUPER_STEPS, w->steps - first), (void *)out};
    multiply_block(&w->layout, &block, NULL, 0, NULL);
}
