enum { VECTOR_BYTES = 32 };

#include "kernels/expansion_loops.h"

MK_INLINE void look_up_line(struct mk_codebook book, union line *line) {
    look_up_singly(book, line);
}

mk_expander *const mk_expand_avx2 = expand;
