/* Rounding to bf16, for devices that have no instruction for it. */
#ifndef HAS_BF16_CONVERSION
INLINE uint32_t to_bf16(float value) {
    uint32_t bits = as_uint(value);
    return (value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* To nearest, ties to even. */
INLINE uint32_t to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
#endif
