/* How a lane's codes lie in its words of a record, and how they become bf16.
 *
 * Codes go in pairs, in the same bits of a word's two halves, so one mask takes out two. Pair
 * 4j + i is a[i] of fragment j. place() puts a pair in, and is the inverse of the other functions.
 *
 * No code needs a conversion: masked, it is already a tiny bf16. The bit patterns 0 to 255 are the
 * numbers n * 2^-133, and a small float's bits are a bf16 once they stand in the right place. */
#ifndef MK_GPU_CUDA_CODES_CUH
#define MK_GPU_CUDA_CODES_CUH

#include "gpu/cuda/common.cuh"

constexpr u32 BOTH_HALVES = 0x00010001, MINUS_ZEROS = 0x80008000;

INLINE u32 multiply_pair(u32 a, u32 b) { return fma_pair(a, b, MINUS_ZEROS); }

/* 2^exponent in both halves. */
INLINE u32 power_pair(int exponent) { return (u32)(127 + exponent) * 0x80 * BOTH_HALVES; }

template <mk_cuda_codes KIND, int BITS> struct Codes;

template <> struct Codes<MK_CUDA_BF16, 16> {
    static METHOD void place(u32 *words, int pair, u32 codes) { words[pair] = codes; }
};

/* E4M3 in bits 15 and 10 to 4 is 2^-120 times its value. Odd pairs fill the other bits. */
template <> struct Codes<MK_CUDA_FP8, 8> {
    static METHOD u32 tiny(const u32 *words, int pair) {
        u32 word = words[pair / 2];
        return pair % 2 ? (word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700) : word & 0x87F087F0;
    }

    static METHOD void place(u32 *words, int pair, u32 codes) {
        u32 signs = codes & 0x00800080;
        words[pair / 2] |= pair % 2 ? signs << 4 | (codes & 0x00700070) << 8 | (codes & 0x000F000F)
                                    : signs << 8 | (codes & 0x007F007F) << 4;
    }
};

/* E2M1 in bits 15 and 8 to 6 is 2^-126 times its value. Three pairs lie three bits apart, and the
 * fourth fills the bits that they leave. */
template <> struct Codes<MK_CUDA_FP4, 4> {
    static METHOD u32 tiny(const u32 *words, int pair) {
        u32 word = words[pair / 4];
        if (pair % 4 < 3) return word << 3 * (pair % 4) & 0x81C081C0;
        return (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0);
    }

    static METHOD void place(u32 *words, int pair, u32 codes) {
        u32 signs = codes & 0x00080008;
        words[pair / 4] |= pair % 4 < 3
                               ? (signs << 12 | (codes & 0x00070007) << 6) >> 3 * (pair % 4)
                               : (codes & 0x000C000C) << 11 | (codes & 0x00030003) << 10;
    }
};

/* Unsigned. Widths of 3, 5 and 6 keep their top bits in further words. */
template <int BITS> struct Codes<MK_CUDA_INT, BITS> {
    static constexpr int LOW = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH = BITS - LOW;
    static constexpr u32 LOW_MASK = ((1U << LOW) - 1) * BOTH_HALVES;
    static constexpr u32 HIGH_MASK = ((1U << HIGH) - 1) * BOTH_HALVES << LOW;

    /* A code that lies within a byte is masked where it is, which saves most shifts. */
    static METHOD int lowest_bit(int pair) { return HIGH ? 0 : pair * LOW % 8; }

    /* code * 2^(lowest_bit - 133) */
    static METHOD u32 tiny(const u32 *words, int pair) {
        int at = pair * LOW, high_at = pair * HIGH;
        u32 low = words[at / 16] >> (at % 16 - lowest_bit(pair)) & LOW_MASK << lowest_bit(pair);
        if constexpr (HIGH == 0) return low;
        u32 high = words[2 * LOW + high_at / 16];
        int shift = high_at % 16 - LOW;
        return low | ((shift > 0 ? high >> shift : high << -shift) & HIGH_MASK);
    }

    /* (code - 2^(BITS - 1)) / 64, exactly. Centring keeps the error of a rounded scale small. */
    static METHOD u32 centered(const u32 *words, int pair) {
        return fma_pair(tiny(words, pair), power_pair(127 - lowest_bit(pair)),
                        power_pair(BITS - 7) | MINUS_ZEROS);
    }

    static METHOD void place(u32 *words, int pair, u32 codes) {
        words[pair * LOW / 16] |= (codes & LOW_MASK) << pair * LOW % 16;
        if constexpr (HIGH != 0)
            words[2 * LOW + pair * HIGH / 16] |= (codes & HIGH_MASK) >> LOW << pair * HIGH % 16;
    }
};

#endif
