/* AVX-VNNI for the kernels in kernels/vector. */
#ifndef MK_KERNELS_X86_AVX_VNNI_H
#define MK_KERNELS_X86_AVX_VNNI_H

#if !defined(MK_SIMDE) && !(defined(__AVXVNNI__) && defined(__FMA__) && defined(__F16C__))
#error "compile with -mavxvnni -mfma -mf16c"
#endif

#include "kernels/x86/vectors_256.h"

#include "kernels/vector/dots.h"

enum { MK_UNSIGNED_DOTS = 1, MK_FACTOR_BITS = 16 };

/* The CPU starts two dot products per cycle and each takes five cycles, so it needs ten independent
 * sums. */
enum { MK_GEMV_TOKENS = 3, MK_TILE_TOKENS = 6, MK_TILE_DOTS = 12 };

/* sum += the dot products of a and b. It is assembly because with intrinsics, compilers copy the
 * sums between registers. */
#ifdef MK_SIMDE
#define MK_DOT(name, sum, a, b)                                                                    \
    ((sum) = (mk_ints)_mm256_##name##_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b)))
#else
#define MK_DOT(name, sum, a, b)                                                                    \
    __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

MK_INLINE mk_ints mk_dot(mk_ints sum, mk_bytes weights, const int8_t *kblock, int64_t quad) {
    MK_DOT(dpbusd, sum, weights, mk_splat(mk_load_f32(kblock + quad * MK_QUAD)));
    return sum;
}

MK_INLINE mk_ints mk_bare_dot(mk_ints sum, mk_ints operand) {
    MK_DOT(dpbusd, sum, operand, operand);
    return sum;
}

MK_INLINE mk_ints mk_add_product(mk_ints sum, mk_ints a, mk_ints b) {
    MK_DOT(dpwssd, sum, a, b);
    return sum;
}

MK_INLINE mk_shorts mk_pair(mk_ints first, mk_ints second) {
    return (mk_shorts)(((mk_words)first & UINT16_MAX) | (mk_words)second << 16);
}

MK_INLINE mk_ints mk_dot_pair(mk_ints sum, mk_shorts numbers, const int16_t *x, int64_t pair) {
    MK_DOT(dpwssd, sum, numbers, mk_splat(mk_load_f32(x + 2 * pair)));
    return sum;
}

#endif
