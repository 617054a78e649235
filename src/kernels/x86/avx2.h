/* What the AVX2 kernels share. A panel is two vectors: rows 0 to 7, and rows 8 to 15. */
#ifndef MK_KERNELS_X86_AVX2_H
#define MK_KERNELS_X86_AVX2_H

#if !defined(__AVX2__) || !defined(__FMA__) || !defined(__F16C__)
#error "compile with -mavx2 -mfma -mf16c"
#endif

#include "kernels/x86/vectors_256.h"

MK_INLINE __m256i mk_load_vector(const void *from) { return _mm256_loadu_si256(from); }

#endif
