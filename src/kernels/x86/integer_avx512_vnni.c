#include "kernels/x86/avx512_vnni.h"

#include "kernels/vector/integer_gemm.h"
#include "kernels/vector/integer_gemv.h"

void mk_multiply_avx512_vnni(const struct mk_packed *w, int64_t panel, const void *const *x,
                             int64_t tokens, mk_panel_sums *sums) {
    (goes_direct(w, tokens) ? multiply_gemv : multiply_gemm)(w, panel, x, tokens, sums);
}

void mk_integer_kernels_avx512_vnni(struct mk_kernels *kernels) {
    set_kernels(kernels, mk_multiply_avx512_vnni);
}
