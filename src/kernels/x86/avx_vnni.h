/* AVX-VNNI for the kernels in kernels/vector. A panel is two vectors. */
#ifndef MK_KERNELS_X86_AVX_VNNI_H
#define MK_KERNELS_X86_AVX_VNNI_H

#if !defined(MK_SIMDE) && !(defined(__AVXVNNI__) && defined(__FMA__) && defined(__F16C__))
#error "compile with -mavxvnni -mfma -mf16c"
#endif

#include "kernels/x86/intrinsics.h"

enum { MK_LANES = 8, MK_HALF_LANES = 8, MK_REGISTERS = 16 };
enum { MK_SHIFTS_BYTES = 0, MK_UNSIGNED_DOTS = 1, MK_FACTOR_BITS = 16 };
#define MK_VECTOR_REGISTER "x"
#define MK_INTEGERS_ONLY

/* Two dots a cycle, of five cycles each, need ten sums. */
enum { MK_FEW_TOKENS = 3, MK_TILE_TOKENS = 6, MK_TILE_DOTS = 12 };

#include "kernels/vector/vector.h"

MK_INLINE mk_floats mk_splat(float value) { return _mm256_set1_ps(value); }

MK_INLINE mk_floats mk_fma(mk_floats a, mk_floats b, mk_floats sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

MK_INLINE __m128i mk_load_8_bytes(const uint8_t *panel, int64_t part) {
    return _mm_loadl_epi64((const __m128i *)(panel + part * MK_LANES));
}

MK_INLINE mk_ints mk_widen_u8(const uint8_t *panel, int64_t part) {
    return (mk_ints)_mm256_cvtepu8_epi32(mk_load_8_bytes(panel, part));
}

MK_INLINE mk_ints mk_widen_i8(const uint8_t *panel, int64_t part) {
    return (mk_ints)_mm256_cvtepi8_epi32(mk_load_8_bytes(panel, part));
}

MK_INLINE mk_halves mk_widen_u8_to_halves(const uint8_t *panel, int64_t part) {
    return (mk_halves)_mm_cvtepu8_epi16(mk_load_8_bytes(panel, part));
}

MK_INLINE mk_words mk_widen_u16(mk_halves halves, int64_t part) {
    (void)part;
    return (mk_words)_mm256_cvtepu16_epi32((__m128i)halves);
}

MK_INLINE mk_floats mk_widen_f16(mk_halves halves, int64_t part) {
    (void)part;
    return _mm256_cvtph_ps((__m128i)halves);
}

MK_INLINE mk_bytes mk_table(const int8_t *values) {
    return (mk_bytes)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)values));
}

MK_INLINE mk_bytes mk_look_up(mk_bytes table, mk_bytes codes) {
    return (mk_bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

/* sum += the products of a and b. With the intrinsics, compilers copy sums from one register to
 * another. */
#ifdef MK_SIMDE
#define MK_DOT(name, sum, a, b)                                                                    \
    ((sum) = (mk_ints)_mm256_##name##_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b)))
#else
#define MK_DOT(name, sum, a, b)                                                                    \
    __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

MK_INLINE mk_ints mk_dot(mk_ints sum, mk_bytes weights, const int8_t *step, int64_t quad) {
    MK_DOT(dpbusd, sum, weights, mk_splat(mk_load_f32(step + quad * MK_QUAD)));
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
