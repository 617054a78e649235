/* The vector functions that kernels/vector needs, for AVX2 and AVX-VNNI. A panel is two vectors. */
#ifndef MK_KERNELS_X86_VECTORS_256_H
#define MK_KERNELS_X86_VECTORS_256_H

#include "kernels/x86/intrinsics.h"

enum { MK_LANES = 8, MK_HALF_LANES = 8, MK_REGISTERS = 16, MK_SHIFTS_BYTES = 0 };
#define MK_VECTOR_REGISTER "x"

#include "kernels/vector/vector.h"

MK_INLINE mk_floats mk_splat(float value) { return _mm256_set1_ps(value); }

MK_INLINE mk_floats mk_fma(mk_floats a, mk_floats b, mk_floats sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

MK_INLINE mk_floats mk_fma_by(mk_floats a, const float *x, int64_t index, mk_floats sum) {
    return mk_fma(a, mk_splat(x[index]), sum);
}

/* Given a NaN, these instructions return their second operand. */
MK_INLINE mk_floats mk_at_most(float limit, mk_floats values) {
    return _mm256_min_ps(mk_splat(limit), values);
}

MK_INLINE mk_floats mk_at_least(float limit, mk_floats values) {
    return _mm256_max_ps(mk_splat(limit), values);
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

#endif
