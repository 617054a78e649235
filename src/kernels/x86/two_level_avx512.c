#include "kernels/x86/avx512.h"

#include "kernels/vector/chains/two_level.h"
#include "kernels/x86/byte_products.h"
#include "kernels/x86/chains.h"

void mk_two_level_kernels_avx512(struct mk_kernels *kernels) { set_kernels(kernels); }
