#include "kernels/arm/neon.h"

#include "kernels/vector/integer_gemm.h"
#include "kernels/vector/integer_gemv.h"

void mk_panel_integer_neon(const struct mk_packed *w, int64_t panel, const void *const *x,
                           int64_t tokens, mk_panel_sums *sums) {
    (goes_direct(w, tokens) ? multiply_gemv : multiply_gemm)(w, panel, x, tokens, sums);
}

void mk_integer_kernels_neon(struct mk_kernels *kernels) {
    set_kernels(kernels, mk_panel_integer_neon);
}
