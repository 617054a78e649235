/* Integer weights times int8 activations: what the kernels for one and two levels of scales, and
 * for signed values, share.
 *
 * The first tile of tokens multiplies the codes as it unpacks them, and leaves them in the
 * first-level cache for the others. The integer sums are exact and the float steps are the same, so
 * both ways give the same bits.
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
    __m256i (*values)[MK_QUADS][2]; /* by step */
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

/* maddubs wants unsigned weights. */
enum { SIGNED_RAISE = 128 };
MK_INLINE __m256i raise_signed(__m256i values) { return values ^ _mm256_set1_epi8(-SIGNED_RAISE); }

MK_INLINE __m256i unpack(struct mk_coding coding, const uint8_t *step, int64_t plane_stride,
                         __m256i table, int quad, int64_t half) {
    __m256i codes = (__m256i)mk_part_codes(step, plane_stride, coding.bits, quad, half);
    if (coding.table) return _mm256_shuffle_epi8(table, codes);
    return coding.chain ? codes : raise_signed(codes);
}

MK_INLINE __m256i broadcast_word(const void *word) {
    return _mm256_castps_si256(_mm256_set1_ps(mk_load_f32(word)));
}

/* to = to (instruction) value, in place and in the order written. Compilers reorder integer sums
 * into trees that outgrow the registers. */
#define IN_ORDER(instruction, to, value)                                                           \
    __asm__ volatile(instruction " %1, %0, %0" : "+x"(to) : "x"(value))

#define PRODUCT_IN_ORDER(instruction, to, first, second)                                           \
    __asm__ volatile(instruction " %2, %1, %0" : "=x"(to) : "x"(first), "x"(second))

MK_INLINE void load_quad(struct tile tile, const struct block *block, int64_t step, int quad,
                         __m256i values[2]) {
    MK_UNROLL
    for (int half = 0; half < 2; half++) {
        values[half] = tile.unpacked ? block->values[step][quad][half]
                                     : unpack(tile.coding, step_codes(tile.coding, block, step),
                                              block->plane_stride, block->table, quad, half);
        MK_KEEP(values[half]);
        if (!tile.unpacked && tile.tokens == TILE_TOKENS)
            block->values[step][quad][half] = values[half];
    }
}

/* Two 16-bit sums a row. */
MK_INLINE void multiply_quad(const __m256i values[2], const int8_t *x, __m256i sums[2]) {
    __m256i four = broadcast_word(x);
    PRODUCT_IN_ORDER("vpmaddubsw", sums[0], values[0], four);
    PRODUCT_IN_ORDER("vpmaddubsw", sums[1], values[1], four);
}

/* Sums a chain of quads from `first` on, in 16 bits. x[t] is a step's codes. */
MK_INLINE void multiply_chain(struct tile tile, const struct block *block, int64_t step, int first,
                              const int8_t *const *x, __m256i sums[][2]) {
    int end = first + tile.coding.chain;
    MK_UNROLL
    for (int quad = first; quad < end; quad++) {
        __m256i values[2];
        load_quad(tile, block, step, quad, values);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            __m256i terms[2];
            multiply_quad(values, x[t] + (int64_t)quad * MK_QUAD, quad == first ? sums[t] : terms);
            if (quad == first) continue;
            IN_ORDER("vpaddw", sums[t][0], terms[0]);
            IN_ORDER("vpaddw", sums[t][1], terms[1]);
        }
    }
}

/* All at once, ahead of what follows: each is the start of a long wait. */
MK_INLINE void convert_totals(struct tile tile, __m256i totals[][2], __m256 dots[][2]) {
    MK_UNROLL
    for (int i = 0; i < 2 * tile.tokens; i++) {
        dots[i / 2][i % 2] = _mm256_cvtepi32_ps(totals[i / 2][i % 2]);
        __asm__ volatile("" : "+x"(dots[i / 2][i % 2]));
    }
}

/* A coding's chain is safe for any activations. For most, one twice as long is safe too, and needs
 * half the widening. */
MK_INLINE bool has_longer_chain(struct mk_coding coding) {
    return 2 * coding.chain * MK_QUAD <= coding.span;
}

MK_INLINE bool longer_chain_is_safe(struct mk_coding coding, int largest, const int16_t peaks[3]) {
    return peaks[coding.chain / 2] * largest <= INT16_MAX;
}

MK_INLINE struct tile with_longer_chain(struct tile tile) {
    tile.coding.chain *= 2;
    return tile;
}

MK_INLINE void prefetch_step(struct tile tile, const struct block *block, int64_t step) {
    if (tile.unpacked) return;
    mk_prefetch_step(step_codes(tile.coding, block, step), block->plane_stride, tile.coding.bits);
}

/* Under the sanitizers all codings share one copy. */
#ifdef MK_ROLLED
#define FOR_EACH_CODING static __attribute__((noinline))
#else
#define FOR_EACH_CODING MK_INLINE
#endif

FOR_EACH_CODING void multiply_panel(struct mk_coding coding, struct scales *scales,
                                    const struct mk_packed *w, int64_t panel, const void *const *x,
                                    int64_t tokens, mk_panel_sums *sums) {
    __m256i values[MK_SUPER_STEPS][MK_QUADS][2];
    struct block block;
    block.values = values;
    block.plane_stride = w->plane_stride;
    block.table = coding.table ? (__m256i)mk_table(w->layout.table) : _mm256_setzero_si256();
    if (!coding.chain) block.table = raise_signed(block.table);
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (block.first_step = 0; block.first_step < w->steps; block.first_step += MK_SUPER_STEPS) {
        block.steps = mk_min(MK_SUPER_STEPS, w->steps - block.first_step);
        block.codes = w->codes + (panel * w->steps + block.first_step) * mk_step_bytes(coding.bits);
        load_scales(coding, &w->layout, &cursor, block.steps, scales);
        int64_t t = 0;
#define TILE(unpacked, n)                                                                          \
    multiply_tile((struct tile){coding, unpacked, n}, &block, scales, x + t, sums + t)
        if (tokens == 1) TILE(false, 1);
        if (tokens == 2) TILE(false, 2);
        if (tokens == 3) TILE(false, 3);
        if (tokens < TILE_TOKENS) continue;
        TILE(false, TILE_TOKENS);
        for (t = TILE_TOKENS; t + TILE_TOKENS <= tokens; t += TILE_TOKENS) TILE(true, TILE_TOKENS);
        if (tokens - t == 1) TILE(true, 1);
        if (tokens - t == 2) TILE(true, 2);
        if (tokens - t == 3) TILE(true, 3);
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
