/* A warp's fragments as matrices, by the PTX manual's figures for m16n8k16. */
#ifndef MK_TESTS_EMULATOR_FRAGMENTS_H
#define MK_TESTS_EMULATOR_FRAGMENTS_H

#include "ptx.h"

namespace emulator {

struct Fragments {
    float a[16][16], b[16][8]; /* [row][k] and [k][token] */

    static float half_of(uint32_t pair, int half) { return as_float(pair >> 16 * half << 16); }

    void set_a(int lane, const uint32_t *registers) {
        for (int i = 0; i < 8; i++)
            a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
                half_of(registers[i / 2], i % 2);
    }

    /* `d_of(lane)` gives a lane's four sums. */
    template <class Sums> void multiply(const Sums &d_of) const {
        for (int row = 0; row < 16; row++) {
            float sums[8] = {};
            for (int k = 0; k < 16; k++)
                for (int token = 0; token < 8; token++) sums[token] += a[row][k] * b[k][token];
            for (int token = 0; token < 8; token++)
                d_of(row % 8 * 4 + token / 2)[row / 8 * 2 + token % 2] += sums[token];
        }
    }
};

} // namespace emulator

#endif
