/* Expands the codebooks that have more than 256 entries with gather instructions. Intel's CPUs from
 * Sapphire Rapids on gather quickly, so the level that only they have takes this. */
enum { VECTOR_BYTES = 64 };
#define VECTOR_INDEX_BITS 16

#include "kernels/expansion_loops.h"
#include "kernels/x86/intrinsics.h"

/* The upper half of each word is the next entry. */
MK_INLINE words gather(const uint16_t *grid, words indices) {
    return (words)_mm512_i32gather_ps((__m512i)indices, grid, sizeof *grid);
}

MK_INLINE words look_up(struct mk_codebook book, words indices) {
    return (gather(book.grid, indices & UINT16_MAX) & UINT16_MAX) | gather(book.grid, indices >> 16)
                                                                        << 16;
}

static void expand_large_grids(const struct mk_packed *w, int64_t panel, int64_t first_kblock,
                               const struct mk_packed *out) {
    bool large = mk_codebook(w->codebook).index_bits > 8;
    (large ? expand : mk_expand_avx512)(w, panel, first_kblock, out);
}

mk_expander *const mk_expand_gathers = expand_large_grids;
