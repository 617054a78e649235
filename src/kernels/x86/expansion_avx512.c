/* `vpermt2w` looks 32 indices up in 64 entries of the grid. An index's higher bits then choose
 * among the results. */
enum { VECTOR_BYTES = 64 };

/* A larger grid would take more permutations than its indices take loads. */
#define VECTOR_INDEX_BITS 10

#include "kernels/expansion_loops.h"
#include "kernels/x86/intrinsics.h"

enum { PERMUTED_BITS = 6 };

MK_INLINE words look_up(struct mk_codebook book, words pairs) {
    __m512i indices = (__m512i)pairs;
    /* Element b waits for the entries whose indices differ from its own only in that higher bit. */
    __m512i waiting[VECTOR_INDEX_BITS - PERMUTED_BITS + 1];
    MK_UNROLL
    for (int run = 0; run < 1 << (book.index_bits - PERMUTED_BITS); run++) {
        const uint16_t *grid = book.grid + (run << PERMUTED_BITS);
        __m512i entries = _mm512_permutex2var_epi16(_mm512_loadu_si512(grid), indices,
                                                    _mm512_loadu_si512(grid + LINE_ENTRIES));
        int ready = __builtin_ctz(~run);
        MK_UNROLL
        for (int bit = 0; bit < VECTOR_INDEX_BITS - PERMUTED_BITS; bit++) {
            __m512i moved = _mm512_slli_epi16(indices, 15 - PERMUTED_BITS - bit);
            if (bit < ready)
                entries =
                    _mm512_mask_blend_epi16(_mm512_movepi16_mask(moved), waiting[bit], entries);
        }
        waiting[ready] = entries;
    }
    return (words)waiting[book.index_bits - PERMUTED_BITS];
}

mk_expander *const mk_expand_avx512 = expand;
