#include "kernels/x86/avx512.h"

#include "kernels/vector/chains/signed.h"
#include "kernels/x86/byte_products.h"
#include "kernels/x86/chains.h"

void mk_signed_kernels_avx512(struct mk_kernels *kernels) { set_kernels(kernels); }
