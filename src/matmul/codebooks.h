/* Brings the codebook types to the kernels, which read only their expanded form. */
#ifndef MK_MATMUL_CODEBOOKS_H
#define MK_MATMUL_CODEBOOKS_H

#include "matmul/activations.h"

/* Does what the operand's kernel does, for a codebook type in either form. */
void mk_multiply_codebook(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums);

/* Does what `kernels->training.widen` does, for weights that may be indices. */
void mk_widen(const struct mk_kernels *kernels, const struct mk_packed *w, int64_t panel,
              int64_t first, float *out);

#endif
