/* Integer weights times int8 activations on AVX2. This is the code that the one-level, two-level
 * and signed kernels have in common.
 *
 * `vpmaddubsw` multiplies bytes and adds neighbouring products in 16 bits. A kernel adds up as many
 * quads as cannot overflow 16 bits, which is called a chain. `vpmaddwd` then widens the sums to 32
 * bits, and multiplies by a scale as it does.
 *
 * The first tile of tokens multiplies the codes as it unpacks them, and leaves them in the L1 cache
 * for the other tiles. The integer sums are exact and the float operations are the same, so both
 * ways give the same bits.
 *
 * The file that includes this defines struct scales, load_scales() and multiply_tile(). */
#ifndef MK_KERNELS_X86_INTEGER_AVX2_H
#define MK_KERNELS_X86_INTEGER_AVX2_H

#include "kernels/x86/avx2.h"

enum { TILE_TOKENS = 4 };

/* One super-block of a panel. The last of a row may be short. */
struct superblock {
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_kblock, kblocks;
    __m256i table;
    __m256i (*values)[MK_QUADS][2]; /* the unpacked codes, by K-block */
};

/* The compile-time parameters of a loop. */
struct tile {
    struct mk_variant variant;
    bool unpacked;
    int tokens;
};

struct scales;

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales);

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums);

MK_INLINE const uint8_t *kblock_codes(struct mk_variant variant,
                                      const struct superblock *superblock, int64_t kblock) {
    return superblock->codes + kblock * mk_kblock_bytes(variant.bits);
}

/* `vpmaddubsw` needs unsigned weights, so signed ones have 128 added. */
enum { SIGNED_RAISE = 128 };
MK_INLINE __m256i raise_signed(__m256i values) { return values ^ _mm256_set1_epi8(-SIGNED_RAISE); }

MK_INLINE __m256i unpack(struct mk_variant variant, const uint8_t *kblock, int64_t plane_stride,
                         __m256i table, int quad, int64_t half) {
    __m256i codes = (__m256i)mk_part_codes(kblock, plane_stride, variant.bits, quad, half);
    if (variant.table) return _mm256_shuffle_epi8(table, codes);
    return variant.chain ? codes : raise_signed(codes);
}

MK_INLINE __m256i broadcast_word(const void *word) {
    return _mm256_castps_si256(_mm256_set1_ps(mk_load_f32(word)));
}

/* Applies `instruction` to `to` and `value` in place, in the order written. Compilers would
 * otherwise reorder integer sums into trees that need too many registers. */
#define IN_ORDER(instruction, to, value)                                                           \
    __asm__ volatile(instruction " %1, %0, %0" : "+x"(to) : "x"(value))

#define PRODUCT_IN_ORDER(instruction, to, first, second)                                           \
    __asm__ volatile(instruction " %2, %1, %0" : "=x"(to) : "x"(first), "x"(second))

MK_INLINE void load_quad(struct tile tile, const struct superblock *superblock, int64_t kblock,
                         int quad, __m256i values[2]) {
    MK_UNROLL
    for (int half = 0; half < 2; half++) {
        values[half] = tile.unpacked
                           ? superblock->values[kblock][quad][half]
                           : unpack(tile.variant, kblock_codes(tile.variant, superblock, kblock),
                                    superblock->plane_stride, superblock->table, quad, half);
        MK_KEEP(values[half]);
        if (!tile.unpacked && tile.tokens == TILE_TOKENS)
            superblock->values[kblock][quad][half] = values[half];
    }
}

/* Multiplies one quad, which gives two 16-bit sums per row. */
MK_INLINE void multiply_quad(const __m256i values[2], const int8_t *x, __m256i sums[2]) {
    __m256i four = broadcast_word(x);
    PRODUCT_IN_ORDER("vpmaddubsw", sums[0], values[0], four);
    PRODUCT_IN_ORDER("vpmaddubsw", sums[1], values[1], four);
}

/* Sums a chain of quads from `first` on, in 16 bits. x[t] is a K-block's codes. */
MK_INLINE void multiply_chain(struct tile tile, const struct superblock *superblock, int64_t kblock,
                              int first, const int8_t *const *x, __m256i sums[][2]) {
    int end = first + tile.variant.chain;
    MK_UNROLL
    for (int quad = first; quad < end; quad++) {
        __m256i values[2];
        load_quad(tile, superblock, kblock, quad, values);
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

/* Converts all totals to floats before any is used, so that the conversions' latencies overlap. */
MK_INLINE void convert_totals(struct tile tile, __m256i totals[][2], __m256 dots[][2]) {
    MK_UNROLL
    for (int i = 0; i < 2 * tile.tokens; i++) {
        dots[i / 2][i % 2] = _mm256_cvtepi32_ps(totals[i / 2][i % 2]);
        __asm__ volatile("" : "+x"(dots[i / 2][i % 2]));
    }
}

/* A variant's chain cannot overflow for any activations. For most activations a chain twice as long
 * cannot either, and it needs half as many `vpmaddwd`. */
MK_INLINE bool has_longer_chain(struct mk_variant variant) {
    return 2 * variant.chain * MK_QUAD <= variant.span;
}

MK_INLINE bool longer_chain_is_safe(struct mk_variant variant, int largest,
                                    const int16_t peaks[3]) {
    return peaks[variant.chain / 2] * largest <= INT16_MAX;
}

MK_INLINE struct tile with_longer_chain(struct tile tile) {
    tile.variant.chain *= 2;
    return tile;
}

MK_INLINE void prefetch_kblock(struct tile tile, const struct superblock *superblock,
                               int64_t kblock) {
    if (tile.unpacked) return;
    mk_prefetch_kblock(kblock_codes(tile.variant, superblock, kblock), superblock->plane_stride,
                       tile.variant.bits);
}

/* Under the sanitizers all variants share one copy. */
#ifdef MK_ROLLED
#define FOR_EACH_VARIANT static __attribute__((noinline))
#else
#define FOR_EACH_VARIANT MK_INLINE
#endif

FOR_EACH_VARIANT void multiply_panel(struct mk_variant variant, struct scales *scales,
                                     const struct mk_packed *w, int64_t panel, const void *const *x,
                                     int64_t tokens, mk_panel_sums *sums) {
    __m256i values[MK_SUPER_KBLOCKS][MK_QUADS][2];
    struct superblock superblock;
    superblock.values = values;
    superblock.plane_stride = w->plane_stride;
    superblock.table = variant.table ? (__m256i)mk_table(w->layout.table) : _mm256_setzero_si256();
    if (!variant.chain) superblock.table = raise_signed(superblock.table);
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (superblock.first_kblock = 0; superblock.first_kblock < w->kblocks;
         superblock.first_kblock += MK_SUPER_KBLOCKS) {
        superblock.kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - superblock.first_kblock);
        superblock.codes = w->codes + (panel * w->kblocks + superblock.first_kblock) *
                                          mk_kblock_bytes(variant.bits);
        load_scales(variant, &w->layout, &cursor, superblock.kblocks, scales);
        int64_t t = 0;
#define TILE(unpacked, n)                                                                          \
    multiply_tile((struct tile){variant, unpacked, n}, &superblock, scales, x + t, sums + t)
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
        multiply_panel((struct mk_variant){__VA_ARGS__, false}, &scales, w, panel, x, tokens,      \
                       sums);                                                                      \
    }

static int64_t probe_chains(int64_t rounds) {
    MK_PROBE(rounds, __m256i, sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(operand, operand)));
    return rounds * MK_PROBE_SUMS * MK_VECTOR_BYTES;
}

#define LIST_KERNEL(name, ...)                                                                     \
    kernels->integer[mk_variant_##name] =                                                          \
        (struct mk_cpu_kernel){panel_##name##_avx2, TILE_TOKENS, form, .probe = probe_chains};

#endif
