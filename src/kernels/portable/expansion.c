/* Compilers turn vectors of this width into NEON or SSE2, or else into scalar code. */
enum { VECTOR_BYTES = 16 };

#include "kernels/expansion_loops.h"

mk_expander *const mk_expand_portable = expand;
