/* AVX-512's dot products, for the integer kernels in kernels/vector. */
#ifndef MK_KERNELS_X86_AVX512_VNNI_H
#define MK_KERNELS_X86_AVX512_VNNI_H

#if !defined(MK_SIMDE) && !defined(__AVX512VNNI__)
#error "compile with -mavx512vnni"
#endif

#include "kernels/x86/avx512.h"

#include "kernels/vector/dots.h"

/* MK_EXACT_TOTALS multiplies by the groups' scales in 32 bits, which is slower but never rounds. */
#ifdef MK_EXACT_TOTALS
enum { MK_UNSIGNED_DOTS = 1, MK_FACTOR_BITS = 32 };
#else
enum { MK_UNSIGNED_DOTS = 1, MK_FACTOR_BITS = 16 };
#endif

/* Each token needs its own pointer to its activations, so the general registers limit a tile's
 * size. */
enum { MK_GEMV_TOKENS = 10, MK_TILE_TOKENS = 10, MK_TILE_DOTS = 10 };

/* sum += the dot products of `vector` with the 32-bit word at `word`. It is assembly because gcc
 * would broadcast the word with a separate instruction, and copy the sum. */
#ifdef MK_SIMDE
#define MK_DOT_WORD(name, sum, vector, word)                                                       \
    ((sum) = (mk_ints)_mm512_##name##_epi32((__m512i)(sum), (__m512i)(vector),                     \
                                            _mm512_set1_epi32((int)mk_load_u32(word))))
#else
#define MK_DOT_WORD(name, sum, vector, word)                                                       \
    __asm__("vp" #name " %2%{1to16%}, %1, %0"                                                      \
            : "+v"(sum)                                                                            \
            : "v"(vector), "m"(*(mk_any_word *)(word)))
typedef const int32_t __attribute__((may_alias)) mk_any_word;
#endif

MK_INLINE mk_ints mk_dot(mk_ints sum, mk_bytes weights, const int8_t *kblock, int64_t quad) {
    MK_DOT_WORD(dpbusd, sum, weights, kblock + quad * MK_QUAD);
    return sum;
}

MK_INLINE mk_ints mk_bare_dot(mk_ints sum, mk_ints operand) {
    return (mk_ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)operand, (__m512i)operand);
}

MK_INLINE mk_ints mk_add_product(mk_ints sum, mk_ints a, mk_ints b) {
    if (MK_FACTOR_BITS == 32) return sum + a * b;
    return (mk_ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

MK_INLINE mk_shorts mk_pair(mk_ints first, mk_ints second) {
    return (mk_shorts)(((mk_words)first & UINT16_MAX) | (mk_words)second << 16);
}

MK_INLINE mk_ints mk_dot_pair(mk_ints sum, mk_shorts numbers, const int16_t *x, int64_t pair) {
    MK_DOT_WORD(dpwssd, sum, numbers, x + 2 * pair);
    return sum;
}

#endif
