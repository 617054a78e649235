/* AVX-512 for the kernels in kernels/vector. A panel is one vector. */
#ifndef MK_KERNELS_X86_AVX512_H
#define MK_KERNELS_X86_AVX512_H

#if !defined(MK_SIMDE) && !(defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__))
#error "compile with -mavx512bw -mavx512vl -mavx512dq"
#endif

#include "kernels/x86/intrinsics.h"

enum { MK_LANES = 16, MK_HALF_LANES = 16, MK_REGISTERS = 32 };
enum { MK_SHIFTS_BYTES = 0 };
#define MK_VECTOR_REGISTER "v"

/* Each token needs its own pointer to its activations, so the general registers limit a tile's
 * size. */
enum { MK_GEMV_FLOAT_TOKENS = 4, MK_FLOAT_TOKENS = 12 };

#include "kernels/vector/vector.h"

MK_INLINE mk_floats mk_splat(float value) { return _mm512_set1_ps(value); }

MK_INLINE mk_floats mk_fma(mk_floats a, mk_floats b, mk_floats sum) {
    return _mm512_fmadd_ps(a, b, sum);
}

MK_INLINE mk_floats mk_fma_by(mk_floats a, const float *x, int64_t index, mk_floats sum) {
    return mk_fma(a, mk_splat(x[index]), sum);
}

/* Given a NaN, these instructions return their second operand. */
MK_INLINE mk_floats mk_at_most(float limit, mk_floats values) {
    return _mm512_min_ps(mk_splat(limit), values);
}

MK_INLINE mk_floats mk_at_least(float limit, mk_floats values) {
    return _mm512_max_ps(mk_splat(limit), values);
}

MK_INLINE __m128i mk_load_16_bytes(const void *bytes) { return _mm_loadu_si128(bytes); }

MK_INLINE mk_ints mk_widen_u8(const uint8_t *panel, int64_t part) {
    return (mk_ints)_mm512_cvtepu8_epi32(mk_load_16_bytes(panel + part * MK_LANES));
}

MK_INLINE mk_ints mk_widen_i8(const uint8_t *panel, int64_t part) {
    return (mk_ints)_mm512_cvtepi8_epi32(mk_load_16_bytes(panel + part * MK_LANES));
}

MK_INLINE mk_halves mk_widen_u8_to_halves(const uint8_t *panel, int64_t part) {
    return (mk_halves)_mm256_cvtepu8_epi16(mk_load_16_bytes(panel + part * MK_LANES));
}

MK_INLINE mk_words mk_widen_u16(mk_halves halves, int64_t part) {
    (void)part;
    return (mk_words)_mm512_cvtepu16_epi32((__m256i)halves);
}

MK_INLINE mk_floats mk_widen_f16(mk_halves halves, int64_t part) {
    (void)part;
    return _mm512_cvtph_ps((__m256i)halves);
}

MK_INLINE mk_bytes mk_table(const int8_t *values) {
    return (mk_bytes)_mm512_broadcast_i32x4(mk_load_16_bytes(values));
}

MK_INLINE mk_bytes mk_look_up(mk_bytes table, mk_bytes codes) {
    return (mk_bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

#endif
