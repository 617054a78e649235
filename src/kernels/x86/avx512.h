/* AVX-512 for the kernels in kernels/vector. A panel is one vector. */
#ifndef MK_KERNELS_X86_AVX512_H
#define MK_KERNELS_X86_AVX512_H

#if !defined(MK_SIMDE) && !(defined(__AVX512BW__) && defined(__AVX512VL__) &&                      \
                            defined(__AVX512DQ__) && defined(__AVX512VNNI__))
#error "compile with -mavx512bw -mavx512vl -mavx512dq -mavx512vnni"
#endif

#include "kernels/x86/intrinsics.h"

enum { MK_LANES = 16, MK_HALF_LANES = 16, MK_REGISTERS = 32 };
enum { MK_SHIFTS_BYTES = 0, MK_UNSIGNED_DOTS = 1, MK_FACTOR_BITS = 16 };
#define MK_VECTOR_REGISTER "v"

/* Each token needs its own pointer to its activations, so the general registers limit a tile's
 * size. */
enum { MK_GEMV_TOKENS = 4, MK_TILE_TOKENS = 10, MK_TILE_DOTS = 10 };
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

MK_INLINE mk_ints mk_add_product(mk_ints sum, mk_ints a, mk_ints b) {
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
