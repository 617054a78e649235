#ifndef MK_BASE_RANDOM_H
#define MK_BASE_RANDOM_H

#include <stdint.h>

/* SplitMix64. */
static inline uint64_t mk_random_bits(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15U;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
}

#endif
