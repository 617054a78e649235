/* `vpermt2w` looks 32 indices up in 64 entries of the grid. An index's higher bits then choose
 * among the results. */
enum { VECTOR_BYTES = 64 };

#include "kernels/expansion_loops.h"
#include "kernels/x86/intrinsics.h"

enum { PERMUTED_BITS = 6 };
enum { MOST_BITS = 10 }; /* a larger grid takes more permutations than its indices take loads */

MK_INLINE void look_up_line(struct mk_codebook book, union line *line) {
    if (book.index_bits > MOST_BITS) {
        look_up_singly(book, line);
        return;
    }
    __m512i indices = (__m512i)line->parts[0];
    /* Element b waits for the entries whose indices differ from its own only in that higher bit. */
    __m512i waiting[MOST_BITS - PERMUTED_BITS + 1];
    MK_UNROLL
    for (int run = 0; run < 1 << (book.index_bits - PERMUTED_BITS); run++) {
        const uint16_t *grid = book.grid + (run << PERMUTED_BITS);
        __m512i entries = _mm512_permutex2var_epi16(_mm512_loadu_si512(grid), indices,
                                                    _mm512_loadu_si512(grid + LINE_ENTRIES));
        int ready = __builtin_ctz(~run);
        MK_UNROLL
        for (int bit = 0; bit < MOST_BITS - PERMUTED_BITS; bit++) {
            __m512i moved = _mm512_slli_epi16(indices, 15 - PERMUTED_BITS - bit);
            if (bit < ready)
                entries =
                    _mm512_mask_blend_epi16(_mm512_movepi16_mask(moved), waiting[bit], entries);
        }
        waiting[ready] = entries;
    }
    line->parts[0] = (words)waiting[book.index_bits - PERMUTED_BITS];
}

mk_expander *const mk_expand_avx512 = expand;
