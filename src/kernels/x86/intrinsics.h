/* The intrinsics of the instruction sets above AVX2. With MK_SIMDE they are SIMDe's emulations,
 * which run on any CPU that has AVX2. */
#ifndef MK_KERNELS_X86_INTRINSICS_H
#define MK_KERNELS_X86_INTRINSICS_H

#include <immintrin.h>

#ifdef MK_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/setzero.h> /* gather.h uses it without including it */

#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cmpgt.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/gather.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>

/* SIMDe 0.8 lacks these. */
#define _mm512_cvtepi8_epi32(bytes) _mm512_cvtepi16_epi32(_mm256_cvtepi8_epi16(bytes))
#define _mm512_cvtepu8_epi32(bytes) _mm512_cvtepi16_epi32(_mm256_cvtepu8_epi16(bytes))
#endif

#endif
