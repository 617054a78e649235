/* Weights with two levels of scales: a small integer per group, and a float per super-block.
 * `vpmaddwd` applies the group's scale as it widens a chain's sums, so only the super-block's total
 * becomes a float:
 *
 *     x.scale * (d * sum of (scale * dot)  +  m * sum of (minimum * the sum of x's codes)) */
#include "kernels/x86/integer_avx2.h"

struct scales {
    int largest; /* the largest value that a weight's code can have */
    __m256 d[2], m[2];
    __m256i groups[MK_SUPERBLOCK / 16][2];   /* a row's scale in both halves of its lane */
    __m256i minimums[MK_SUPERBLOCK / 32][2]; /* of two groups per lane */
};

/* Spreads 8 of 16 bytes over the lanes. Each goes to byte `place` (0 or 1) of both 16-bit halves of
 * its lane. */
MK_INLINE __m256i spread_bytes(__m256i bytes, int half, int place) {
    __m256i order =
        _mm256_setr_epi32(0, 0x10001, 0x20002, 0x30003, 0x40004, 0x50005, 0x60006, 0x70007);
    order = _mm256_add_epi16(order, _mm256_set1_epi16((short)(8 * half)));
    order = place ? _mm256_slli_epi16(order, 8) | _mm256_set1_epi16(0x80)
                  : order | _mm256_set1_epi16((short)0x8000);
    return _mm256_shuffle_epi8(bytes, order);
}

MK_INLINE void load_group(enum mk_scaling scaling, const uint8_t *record, int half, __m256i *scale,
                          __m256i *minimum) {
    __m256i bytes = (__m256i)mk_table((const int8_t *)record);
    if (scaling == MK_SCALE_SUB_I8) {
        *scale = *minimum = _mm256_srai_epi16(spread_bytes(bytes, half, 1), 8);
    } else if (scaling == MK_SCALE_SUB_U8) {
        *scale = spread_bytes(bytes, half, 0);
        *minimum = spread_bytes((__m256i)mk_table((const int8_t *)record + MK_PANEL), half, 0);
    } else {
        *scale = spread_bytes(bytes, half, 0) & _mm256_set1_epi16(15);
        *minimum = _mm256_srli_epi16(spread_bytes(bytes, half, 0), 4);
    }
}

MK_INLINE const uint8_t *load_superblock(enum mk_scaling scaling, float zero, const uint8_t *record,
                                         int64_t span, int64_t groups, struct scales *scales) {
    int64_t record_bytes = scaling == MK_SCALE_SUB_U8 ? 2 * MK_PANEL : MK_PANEL;
    int64_t header_bytes = mk_super_scale_count(scaling) * MK_PANEL * 2;
    MK_UNROLL
    for (int64_t at = 0; at < header_bytes + MK_SUPERBLOCK / span * record_bytes; at += MK_LINE)
        __builtin_prefetch(record + at + MK_PREFETCH_BYTES);
    for (int64_t half = 0; half < 2; half++) {
        const __m128i *halves = (const __m128i *)record + half;
        scales->d[half] = _mm256_cvtph_ps(_mm_loadu_si128(halves));
        if (scaling == MK_SCALE_SUB_I8) scales->m[half] = scales->d[half] * -zero;
        else scales->m[half] = -_mm256_cvtph_ps(_mm_loadu_si128(halves + 2));
    }
    record += header_bytes;
    /* A short super-block repeats its last group. */
    MK_UNROLL
    for (int64_t group = 0; group < MK_SUPERBLOCK / span; group += 2) {
        MK_UNROLL
        for (int half = 0; half < 2; half++) {
            __m256i minimums[2];
            MK_UNROLL
            for (int i = 0; i < 2; i++)
                load_group(scaling, record + mk_min(group + i, groups - 1) * record_bytes, half,
                           &scales->groups[group + i][half], &minimums[i]);
            scales->minimums[group / 2][half] = _mm256_blend_epi16(minimums[0], minimums[1], 0xAA);
        }
    }
    return record + groups * record_bytes;
}

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales) {
#define LOAD(scaling, kblocks)                                                                     \
    cursor->record = load_superblock(scaling, layout->zero, cursor->record, variant.span,          \
                                     (kblocks)*MK_KBLOCK / variant.span, scales)
    scales->largest = layout->largest;
    if (kblocks < MK_SUPER_KBLOCKS) LOAD(layout->scaling, kblocks);
    else if (layout->scaling == MK_SCALE_SUB_I8) LOAD(MK_SCALE_SUB_I8, MK_SUPER_KBLOCKS);
    else if (layout->scaling == MK_SCALE_SUB_U8) LOAD(MK_SCALE_SUB_U8, MK_SUPER_KBLOCKS);
    else LOAD(MK_SCALE_SUB_U4, MK_SUPER_KBLOCKS);
}

MK_INLINE void multiply_kblock(struct tile tile, const struct superblock *superblock,
                               const struct scales *scales, int64_t kblock, const int8_t *const *x,
                               __m256i totals[][2]) {
    int chain = tile.variant.chain;
    MK_UNROLL
    for (int quad = 0; quad < MK_QUADS; quad += chain) {
        __m256i sums[TILE_TOKENS][2];
        multiply_chain(tile, superblock, kblock, quad, x, sums);
        int64_t group =
            kblock * (MK_KBLOCK / tile.variant.span) + quad * MK_QUAD / tile.variant.span;
        __m256i scale[2] = {scales->groups[group][0], scales->groups[group][1]};
        MK_KEEP(scale[0]);
        MK_KEEP(scale[1]);
        MK_UNROLL
        for (int i = 0; i < 2 * tile.tokens; i++) {
            __m256i sum = _mm256_madd_epi16(sums[i / 2][i % 2], scale[i % 2]);
            /* A wide tile has no registers left for its totals. Two tokens on unpacked weights
             * would have enough, but are slower that way. */
            if (chain > 1 && tile.tokens > (tile.unpacked ? 1 : 2))
                __asm__("vpaddd %1, %0, %0\n\tvmovdqa %0, %1"
                        : "+x"(sum), "+m"(totals[i / 2][i % 2]));
            else IN_ORDER("vpaddd", totals[i / 2][i % 2], sum);
        }
    }
}

MK_INLINE void multiply_words(const __m256i values[2], __m256i two, __m256i sums[2]) {
    PRODUCT_IN_ORDER("vpmaddwd", sums[0], values[0], two);
    PRODUCT_IN_ORDER("vpmaddwd", sums[1], values[1], two);
}

/* The groups that a short super-block lacks are multiplied by sums of zero. */
MK_INLINE void sum_offsets(struct tile tile, const struct scales *scales,
                           const struct mk_q8_superblock *const *tokens, __m256i offsets[][2]) {
    int64_t pairs = MK_SUPERBLOCK / tile.variant.span / 2;
    MK_UNROLL
    for (int64_t pair = 0; pair < pairs; pair++) {
        __m256i minimums[2] = {scales->minimums[pair][0], scales->minimums[pair][1]};
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            const int16_t *code_sums =
                tile.variant.span == 16 ? tokens[t]->sums_by_16 : tokens[t]->sums_by_32;
            __m256i two = broadcast_word(code_sums + 2 * pair);
            __m256i terms[2];
            multiply_words(minimums, two, pair ? terms : offsets[t]);
            if (!pair) continue;
            IN_ORDER("vpaddd", offsets[t][0], terms[0]);
            IN_ORDER("vpaddd", offsets[t][1], terms[1]);
        }
    }
}

MK_INLINE void finish_token(const struct scales *scales, float scale, const __m256i totals[2],
                            const __m256i offsets[2], float *sums) {
    MK_KEEP_POINTER(sums);
    MK_UNROLL
    for (int64_t half = 0; half < 2; half++) {
        __m256 dot = _mm256_fmadd_ps(_mm256_cvtepi32_ps(offsets[half]), scales->m[half],
                                     scales->d[half] * _mm256_cvtepi32_ps(totals[half]));
        _mm256_store_ps(sums + 8 * half, _mm256_fmadd_ps(dot, _mm256_set1_ps(scale),
                                                         _mm256_load_ps(sums + 8 * half)));
    }
}

MK_INLINE void multiply_superblock(struct tile tile, const struct superblock *superblock,
                                   const struct scales *scales, const void *const *rows,
                                   mk_panel_sums *sums) {
    const struct mk_q8_superblock *tokens[TILE_TOKENS];
    __m256i totals[TILE_TOKENS][2];
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++) {
        tokens[t] =
            (const struct mk_q8_superblock *)rows[t] + superblock->first_kblock / MK_SUPER_KBLOCKS;
        totals[t][0] = totals[t][1] = _mm256_setzero_si256();
    }
    for (int64_t kblock = 0; kblock < superblock->kblocks; kblock++) {
        prefetch_kblock(tile, superblock, kblock);
        const int8_t *x[TILE_TOKENS];
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) x[t] = tokens[t]->codes + kblock * MK_KBLOCK;
        multiply_kblock(tile, superblock, scales, kblock, x, totals);
    }

    __m256i offsets[TILE_TOKENS][2];
    MK_KEEP_POINTER(scales);
    sum_offsets(tile, scales, tokens, offsets);
    MK_UNROLL
    for (int t = 0; t < tile.tokens; t++)
        finish_token(scales, tokens[t]->scale, totals[t], offsets[t], sums[t]);
}

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums) {
    bool safe = (tile.unpacked || !tile.variant.table) && has_longer_chain(tile.variant);
    for (int t = 0; safe && t < tile.tokens; t++) {
        const struct mk_q8_superblock *token =
            (const struct mk_q8_superblock *)rows[t] + superblock->first_kblock / MK_SUPER_KBLOCKS;
        safe = longer_chain_is_safe(tile.variant, scales->largest, token->peaks);
    }
    if (safe) multiply_superblock(with_longer_chain(tile), superblock, scales, rows, sums);
    else multiply_superblock(tile, superblock, scales, rows, sums);
}

MK_UNSIGNED_TWO_LEVEL_VARIANTS(DEFINE_KERNEL)

void mk_two_level_kernels_avx2(struct mk_kernels *kernels) {
    enum mk_form form = MK_FORM_SUPERBLOCKS;
    MK_UNSIGNED_TWO_LEVEL_VARIANTS(LIST_KERNEL)
}
