/* Integer helpers, unaligned loads, and the narrow floating-point formats. */
#ifndef MK_BASE_NUMBERS_H
#define MK_BASE_NUMBERS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "moekit needs a 64-bit little-endian machine");

#define MK_COUNT(array) ((int64_t)(sizeof(array) / sizeof(__typeof__(*(array)))))

/* Forces inlining, so that a function is specialised for its constant arguments. */
#define MK_INLINE static inline __attribute__((always_inline))

static inline int64_t mk_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t mk_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t mk_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t mk_round_up(int64_t a, int64_t b) { return mk_ceil_div(a, b) * b; }

#define MK_DEFINE_LOAD(name, type)                                                                 \
    static inline type name(const void *from) {                                                    \
        type value;                                                                                \
        memcpy(&value, from, sizeof value);                                                        \
        return value;                                                                              \
    }
MK_DEFINE_LOAD(mk_load_u16, uint16_t)
MK_DEFINE_LOAD(mk_load_u32, uint32_t)
MK_DEFINE_LOAD(mk_load_u64, uint64_t)
MK_DEFINE_LOAD(mk_load_f32, float)

static inline float mk_from_bits(uint32_t bits) { return mk_load_f32(&bits); }
static inline uint32_t mk_to_bits(float value) { return mk_load_u32(&value); }

static inline float mk_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t rest = half & 0x7FFFU;
    if (rest < 0x0400) return mk_from_bits(sign | mk_to_bits((float)rest * 0x1p-24F));
    return mk_from_bits(sign | ((rest << 13) + (rest < 0x7C00 ? 0x38000000U : 0x70000000U)));
}

/* Rounds a value that is not negative up to an f16. */
static inline uint16_t mk_to_f16_upward(float value) {
    if (!(value <= 65504)) return isnan(value) ? 0x7E00 : 0x7C00;
    if (value < 0x1p-14F) return (uint16_t)ceilf(value * 0x1p24F);
    return (uint16_t)((mk_to_bits(value) - 0x38000000U + 0x1FFF) >> 13);
}

static inline float mk_from_bf16(uint16_t half) { return mk_from_bits((uint32_t)half << 16); }

/* Rounds to nearest, with ties to even. */
static inline uint16_t mk_to_bf16(float value) {
    uint32_t bits = mk_to_bits(value);
    return (uint16_t)((isnan(value) ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float mk_round_bf16(float value) { return mk_from_bf16(mk_to_bf16(value)); }

static inline float mk_from_e4m3(uint8_t byte) {
    if ((byte & 0x7F) == 0x7F) return NAN;
    return mk_from_f16((uint16_t)((byte & 0x80) << 8 | (byte & 0x7F) << 7)) * 256;
}

/* 255 gives infinity. */
static inline float mk_from_e8m0(uint8_t byte) {
    return mk_from_bits(byte ? (uint32_t)byte << 23 : 0x400000);
}

#endif
