/* The parts of the integer kernels of avx2 and avx512bw, which are compiled one by one. */
#ifndef MK_KERNELS_X86_CHAINS_H
#define MK_KERNELS_X86_CHAINS_H

#include "kernels/kernels.h"

mk_level_init mk_packers_avx2;
mk_level_init mk_one_level_kernels_avx2, mk_two_level_kernels_avx2, mk_signed_kernels_avx2;
mk_level_init mk_one_level_kernels_avx512, mk_two_level_kernels_avx512, mk_signed_kernels_avx512;

#endif
