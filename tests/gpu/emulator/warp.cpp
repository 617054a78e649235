/* The instructions that a whole warp takes part in, and bf16 arithmetic. */
#include "fragments.h"

using namespace emulator;

namespace {

struct Word {
    uint32_t value;
    int lane;
    uint32_t result;
};

/* Each lane gets result_of(lane's own operands, all lanes' operands). */
template <uint32_t (*RESULT_OF)(const Word &, const Word *const *), bool SAME_FOR_ALL>
uint32_t exchange(uint32_t value, int lane) {
    Word own = {value, lane, 0};
    block->meet_warp(
        [](void *const *operands) {
            Word *lanes[LANES];
            for (int l = 0; l < LANES; l++) lanes[l] = static_cast<Word *>(operands[l]);
            for (int l = 0; l < LANES; l++)
                lanes[l]->result =
                    SAME_FOR_ALL && l ? lanes[0]->result : RESULT_OF(*lanes[l], lanes);
        },
        &own);
    return own.result;
}

uint32_t named_lane(const Word &own, const Word *const *lanes) {
    return lanes[own.lane % LANES]->value;
}

uint32_t votes(const Word &, const Word *const *lanes) {
    uint32_t bits = 0;
    for (int l = 0; l < LANES; l++) bits |= lanes[l]->value << l;
    return bits;
}

uint32_t largest(const Word &, const Word *const *lanes) {
    uint32_t value = 0;
    for (int l = 0; l < LANES; l++) value = max(value, lanes[l]->value);
    return value;
}

/* Subnormal floats are slow on many CPUs, and the kernels' codes are all subnormal. */
double widen(uint32_t bf16) {
    if (bf16 & 0x7F80) return as_float(bf16 << 16);
    return (bf16 & 0x8000 ? -0x1p-133 : 0x1p-133) * (bf16 & 0x7F);
}

/* Rounding to odd on the way to f32 makes the two roundings equal one. */
uint32_t narrow(double value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, 8);
    constexpr uint64_t CUT = (1 << 29) - 1;
    bits = (bits & ~CUT) | (bits & CUT ? CUT + 1 : 0);
    memcpy(&value, &bits, 8);
    return round_to_bf16((float)value);
}

} // namespace

uint32_t shuffle(uint32_t value, int lane) { return exchange<named_lane, false>(value, lane); }
uint32_t warp_ballot(bool value) { return exchange<votes, true>(value, 0); }
uint32_t warp_max(uint32_t value) { return exchange<largest, true>(value, 0); }

void warp_barrier() {
    block->meet_warp([](void *const *) {}, nullptr);
}

uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    return narrow(widen(a & 0xFFFF) * widen(b & 0xFFFF) + widen(c & 0xFFFF)) |
           narrow(widen(a >> 16) * widen(b >> 16) + widen(c >> 16)) << 16;
}

void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    struct Operands {
        float *d;
        const uint32_t *a;
        uint32_t b[2];
    } own = {d, a, {b0, b1}};
    block->meet_warp(
        [](void *const *lanes) {
            Fragments f;
            for (int lane = 0; lane < LANES; lane++) {
                const auto *operands = static_cast<Operands *>(lanes[lane]);
                f.set_a(lane, operands->a);
                for (int i = 0; i < 4; i++)
                    f.b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
                        Fragments::half_of(operands->b[i / 2], i % 2);
            }
            f.multiply([&](int lane) { return static_cast<Operands *>(lanes[lane])->d; });
        },
        &own);
}

void load_matrices(uint32_t *b, uint32_t address) {
    struct Operands {
        uint32_t *b, address;
    } own = {b, address};
    block->meet_warp(
        [](void *const *lanes) {
            for (int named = 0; named < LANES; named++) {
                const uint8_t *row =
                    block->shared_at(static_cast<Operands *>(lanes[named])->address, 16);
                for (int c = 0; c < 4; c++)
                    memcpy(static_cast<Operands *>(lanes[named % 8 * 4 + c])->b + named / 8,
                           row + 4 * c, 4);
            }
        },
        &own);
}
