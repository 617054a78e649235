#include "kernels/x86/avx_vnni.h"

#include "kernels/vector/integer_gemm.h"
#include "kernels/vector/integer_gemv.h"

static void multiply(const struct mk_packed *w, int64_t panel, const void *const *x, int64_t tokens,
                     mk_panel_sums *sums) {
    (tokens > MK_GEMV_TOKENS ? multiply_gemm : multiply_gemv)(w, panel, x, tokens, sums);
}

void mk_integer_kernels_avx_vnni(struct mk_kernels *kernels) { set_kernels(kernels, multiply); }
