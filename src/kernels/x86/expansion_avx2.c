enum { VECTOR_BYTES = 32 };

#include "kernels/expansion_loops.h"

mk_expander *const mk_expand_avx2 = expand;
