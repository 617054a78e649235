/* The integer kernels of the two levels that have no dot-product instruction. */
#include "kernels/x86/chains.h"

void mk_integer_kernels_avx2(struct mk_kernels *kernels) {
    mk_packers_avx2(kernels);
    mk_one_level_kernels_avx2(kernels);
    mk_two_level_kernels_avx2(kernels);
    mk_signed_kernels_avx2(kernels);
}

#ifndef MK_AVX2_ONLY
void mk_integer_kernels_avx512(struct mk_kernels *kernels) {
    mk_one_level_kernels_avx512(kernels);
    mk_two_level_kernels_avx512(kernels);
    mk_signed_kernels_avx512(kernels);
}
#endif
