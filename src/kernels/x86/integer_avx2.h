/* Integer weights times int8 activations: what the kernels for one and two levels of scales share.
 *
 * A few tokens multiply the codes as they are unpacked; more share a block that is unpacked once
 * into the first-level cache. The integer sums are exact and the float steps are the same, so both
 * ways give the same bits.
 *
 * The including file defines struct scales, load_scales() and multiply_tile(). */
#ifndef MK_KERNELS_X86_INTEGER_AVX2_H
#define MK_KERNELS_X86_INTEGER_AVX2_H

#include "kernels/x86/avx2.h"

enum { TILE_TOKENS = 4 };

/* Up to MK_SUPER columns of a panel. */
struct block {
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_step, steps;
    __m256i table;
    __m256i values[MK_SUPER_STEPS][MK_QUADS][2];
};

/* The compile-time shape of a loop. */
struct tile {
    struct mk_coding coding;
    bool unpacked;
    int tokens;
};

struct scales;

MK_INLINE void load_scales(struct mk_coding coding, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t steps, struct scales *scales);

MK_INLINE void multiply_tile(struct tile tile, const struct block *block,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums);

MK_INLINE const uint8_t *step_codes(struct mk_coding coding, const struct block *block,
                                    int64_t step) {
    return block->codes + step * mk_step_bytes(coding.bits);
}

MK_INLINE __m256i unpack(struct mk_coding coding, const uint8_t *step, int64_t plane_stride,
                         __m256i table, int quad, int64_t half) {
    __m256i codes = mk_quad_codes(step + half * MK_HALF, plane_stride, quad, coding.bits);
    return coding.table ? _mm256_shuffle_epi8(table, codes) : codes;
}

MK_INLINE __m256i broadcast_word(const void *word) {
    return _mm256_castps_si256(_mm256_set1_ps(mk_load_f32(word)));
}

MK_INLINE int chain_quads(struct mk_coding coding) { return coding.chain ? coding.chain : 1; }

/* Sums a chain of quads from `first` on, in 16 bits: two sums a row. x[t] is a step's codes. */
MK_INLINE void multiply_chain(struct tile tile, const struct block *block, int64_t step, int first,
                              const int8_t *const *x, __m256i sums[][2]) {
    struct mk_coding coding = tile.coding;
    int end = first + chain_quads(coding);
    MK_UNROLL
    for (int quad = first; quad < end; quad++) {
        __m256i values[2];
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            values[half] = tile.unpacked ? block->values[step][quad][half]
                                         : unpack(coding, step_codes(coding, block, step),
                                                  block->plane_stride, block->table, quad, half);
            MK_PIN(values[half]);
        }
        MK_UNROLL
        for (int i = 0; i < 2 * tile.tokens; i++) {
            __m256i four = broadcast_word(x[i / 2] + (int64_t)quad * MK_QUAD);
            __m256i value = values[i % 2];
            /* maddubs wants one unsigned side, so signed weights hand over their signs. */
            __m256i pairs = coding.chain ? _mm256_maddubs_epi16(value, four)
                                         : _mm256_maddubs_epi16(_mm256_abs_epi8(value),
                                                                _mm256_sign_epi8(four, value));
            if (quad == first) sums[i / 2][i % 2] = pairs;
            else MK_ADD_IN_PLACE("vpaddw", sums[i / 2][i % 2], pairs);
        }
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

MK_INLINE void multiply_panel(struct mk_coding coding, struct scales *scales,
                              const struct mk_packed *w, int64_t panel, const void *const *x,
                              int64_t tokens, mk_panel_sums *sums) {
    struct block block;
    block.plane_stride = w->plane_stride;
    block.table = coding.table ? mk_load_table(w->layout.table) : _mm256_setzero_si256();
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (block.first_step = 0; block.first_step < w->steps; block.first_step += MK_SUPER_STEPS) {
        block.steps = mk_min(MK_SUPER_STEPS, w->steps - block.first_step);
        block.codes = w->codes + (panel * w->steps + block.first_step) * mk_step_bytes(coding.bits);
        load_scales(coding, &w->layout, &cursor, block.steps, scales);
        int64_t t = 0;
#define TILE(unpacked, n)                                                                          \
    multiply_tile((struct tile){coding, unpacked, n}, &block, scales, x + t, sums + t)
        if (tokens >= 2 * (int64_t)TILE_TOKENS) {
            unpack_block(coding, &block);
            for (; t + TILE_TOKENS <= tokens; t += TILE_TOKENS) TILE(true, TILE_TOKENS);
        } else if (tokens >= TILE_TOKENS) {
            TILE(false, TILE_TOKENS);
            t = TILE_TOKENS;
        }
        if (tokens - t == 1) TILE(false, 1);
        if (tokens - t == 2) TILE(false, 2);
        if (tokens - t == 3) TILE(false, 3);
    }
}

#define DEFINE_KERNEL(name, ...)                                                                   \
    static void panel_##name##_avx2(const struct mk_packed *w, int64_t panel,                      \
                                    const void *const *x, int64_t tokens, mk_panel_sums *sums) {   \
        struct scales scales;                                                                      \
        multiply_panel((struct mk_coding){__VA_ARGS__, false}, &scales, w, panel, x, tokens,       \
                       sums);                                                                      \
    }

#define LIST_KERNEL(name, ...) kernels[mk_coding_##name] = panel_##name##_avx2;

#endif
