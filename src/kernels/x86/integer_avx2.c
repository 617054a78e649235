/* Integer weights times int8 activations. A few tokens multiply the codes as they are unpacked;
 * more share a block that is unpacked once into the first-level cache. The integer sums are exact
 * and the float steps are the same, so both ways give the same bits. */
#include "kernels/x86/avx2.h"

enum { TILE_TOKENS = 4, BLOCK_STEPS = MK_SUPER / MK_STEP };

/* Up to MK_SUPER columns of a panel. */
struct block {
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_step, steps;
    __m256i table;
    struct mk_terms terms[MK_SUPER / 16];
    __m256i values[BLOCK_STEPS][MK_QUADS][2];
};

MK_INLINE __m256i unpack(struct mk_coding coding, const uint8_t *step, int64_t plane_stride,
                         __m256i table, int quad, int64_t half) {
    __m256i codes = mk_quad_codes(step + half * MK_HALF, plane_stride, quad, coding.bits);
    return coding.table ? _mm256_shuffle_epi8(table, codes) : codes;
}

MK_INLINE __m256i broadcast_quad(const struct mk_q8 *x, int64_t quad) {
    return _mm256_castps_si256(_mm256_set1_ps(mk_load_f32(x->codes + quad * MK_QUAD)));
}

/* Adds one quad's products to the 16-bit sums, or starts them. */
MK_INLINE void multiply_quad(struct mk_coding coding, const __m256i values[2],
                             const struct mk_q8 *const *x, int tokens, int quad, bool start,
                             __m256i sums[][2]) {
    /* maddubs wants one unsigned side, so signed weights hand their signs to the activations. */
    __m256i magnitudes[2] = {_mm256_abs_epi8(values[0]), _mm256_abs_epi8(values[1])};
    MK_UNROLL
    for (int t = 0; t < tokens; t++) {
        __m256i four = broadcast_quad(x[t], quad);
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            __m256i pairs =
                coding.chain
                    ? _mm256_maddubs_epi16(values[half], four)
                    : _mm256_maddubs_epi16(magnitudes[half], _mm256_sign_epi8(four, values[half]));
            /* With no room for a chain in 16 bits, the sums are of 32. */
            if (coding.chain <= 1) pairs = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            if (start) sums[t][half] = pairs;
            else if (coding.chain > 1) MK_ADD_IN_PLACE("vpaddw", sums[t][half], pairs);
            else MK_ADD_IN_PLACE("vpaddd", sums[t][half], pairs);
        }
    }
}

MK_INLINE void multiply_span(struct mk_coding coding, bool unpacked, const struct block *block,
                             int64_t step, int span, const struct mk_q8 *const *x, int tokens,
                             __m256i totals[][2]) {
    int quads = coding.span / MK_QUAD;
    int chain = coding.chain > 1 ? coding.chain : quads;
    const uint8_t *codes = block->codes + step * mk_step_bytes(coding.bits);
    __m256i sums[TILE_TOKENS][2];
    MK_UNROLL
    for (int i = 0; i < quads; i++) {
        int quad = span * quads + i;
        __m256i values[2];
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            values[half] =
                unpacked ? block->values[step][quad][half]
                         : unpack(coding, codes, block->plane_stride, block->table, quad, half);
            MK_PIN(values[half]);
        }
        multiply_quad(coding, values, x, tokens, quad, i % chain == 0, sums);
        if ((i + 1) % chain) continue;
        MK_UNROLL
        for (int j = 0; j < 2 * tokens; j++) {
            __m256i sum = sums[j / 2][j % 2];
            if (coding.chain > 1) sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
            totals[j / 2][j % 2] = i < chain ? sum : _mm256_add_epi32(totals[j / 2][j % 2], sum);
        }
    }
}

MK_INLINE void multiply_tile(struct mk_coding coding, bool unpacked, const struct block *block,
                             const void *const *rows, int tokens, mk_panel_sums *sums) {
    int spans = MK_STEP / coding.span;
    const struct mk_q8 *x[TILE_TOKENS];
    MK_UNROLL
    for (int t = 0; t < tokens; t++) x[t] = (const struct mk_q8 *)rows[t] + block->first_step;
    for (int64_t step = 0; step < block->steps; step++) {
        if (!unpacked)
            mk_prefetch_step(block->codes + step * mk_step_bytes(coding.bits), block->plane_stride,
                             coding.bits);
        MK_UNROLL
        for (int span = 0; span < spans; span++) {
            __m256i totals[TILE_TOKENS][2];
            multiply_span(coding, unpacked, block, step, span, x, tokens, totals);
            const struct mk_terms *terms = &block->terms[step * spans + span];
            MK_UNROLL
            for (int t = 0; t < tokens; t++) {
                __m256 code_sum = _mm256_set1_ps(x[t]->sums[spans == 1 ? 2 : span]);
                __m256 scale = _mm256_set1_ps(x[t]->scale);
                MK_UNROLL
                for (int64_t half = 0; half < 2; half++) {
                    __m256 dot =
                        _mm256_fmadd_ps(_mm256_cvtepi32_ps(totals[t][half]), terms->scales[half],
                                        _mm256_mul_ps(terms->minimums[half], code_sum));
                    float *sum = sums[t] + 8 * half;
                    _mm256_store_ps(sum, _mm256_fmadd_ps(dot, scale, _mm256_load_ps(sum)));
                }
            }
        }
        MK_UNROLL
        for (int t = 0; t < tokens; t++) x[t]++;
    }
}

MK_INLINE void unpack_block(struct mk_coding coding, struct block *block) {
    int64_t plane_stride = block->plane_stride;
    __m256i table = block->table;
    const uint8_t *codes = block->codes;
    for (int64_t step = 0; step < block->steps; step++, codes += mk_step_bytes(coding.bits)) {
        mk_prefetch_step(codes, plane_stride, coding.bits);
        MK_UNROLL
        for (int i = 0; i < 2 * MK_QUADS; i++)
            block->values[step][i / 2][i % 2] =
                unpack(coding, codes, plane_stride, table, i / 2, i % 2);
    }
}

MK_INLINE void multiply_panel(struct mk_coding coding, const struct mk_packed *w, int64_t panel,
                              const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    struct block block;
    block.plane_stride = w->plane_stride;
    block.table = coding.table ? mk_load_table(w->layout.table) : _mm256_setzero_si256();
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (block.first_step = 0; block.first_step < w->steps; block.first_step += BLOCK_STEPS) {
        block.steps = mk_min(BLOCK_STEPS, w->steps - block.first_step);
        block.codes = w->codes + (panel * w->steps + block.first_step) * mk_step_bytes(coding.bits);
        mk_next_terms_avx2(&w->layout, &cursor, coding.span, block.steps * MK_STEP / coding.span,
                           block.terms);
        int64_t t = 0;
        if (tokens >= 2 * TILE_TOKENS) {
            unpack_block(coding, &block);
            for (; t + TILE_TOKENS <= tokens; t += TILE_TOKENS)
                multiply_tile(coding, true, &block, x + t, TILE_TOKENS, sums + t);
        } else if (tokens >= TILE_TOKENS) {
            multiply_tile(coding, false, &block, x, TILE_TOKENS, sums);
            t = TILE_TOKENS;
        }
        if (tokens - t == 1) multiply_tile(coding, false, &block, x + t, 1, sums + t);
        if (tokens - t == 2) multiply_tile(coding, false, &block, x + t, 2, sums + t);
        if (tokens - t == 3) multiply_tile(coding, false, &block, x + t, 3, sums + t);
    }
}

#define DEFINE_KERNEL(name, ...)                                                                   \
    static void panel_##name##_avx2(const struct mk_packed *w, int64_t panel,                      \
                                    const void *const *x, int64_t tokens, mk_panel_sums *sums) {   \
        multiply_panel((struct mk_coding){__VA_ARGS__}, w, panel, x, tokens, sums);                \
    }
MK_INTEGER_CODINGS(DEFINE_KERNEL)

void mk_integer_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]) {
#define LIST_KERNEL(name, ...) kernels[mk_coding_##name] = panel_##name##_avx2;
    MK_INTEGER_CODINGS(LIST_KERNEL)
}
