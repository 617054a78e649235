/* Compilers turn vectors of this width into NEON or SSE2, or else into scalar code. */
enum { VECTOR_BYTES = 16 };

#include "kernels/expansion_loops.h"

MK_INLINE void look_up_line(struct mk_codebook book, union line *line) {
    look_up_singly(book, line);
}

mk_expander *const mk_expand_portable = expand;
