/* The twins of src/gpu/cuda/ptx.cuh, written from the PTX manual. Included first, this file takes
 * that one's place. */
#ifndef MK_GPU_CUDA_PTX_CUH
#define MK_GPU_CUDA_PTX_CUH

#include "block.h"
#include <cstring>
#include <math.h>

#define INLINE static inline
#define METHOD inline
#define SHARED alignas(32) static /* blocks that are live together are of different kernels */
#define CONSTANT static const
#define UNROLL
#define NO_UNROLL
#define CUDA_KERNEL(threads, blocks) static void
#define ARGUMENTS const

/* With CUDA's alignments, so that UBSan sees a load that a GPU would refuse. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(8) int2 {
    int x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(16) int4 {
    int x, y, z, w;
};

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

/* Threads and blocks */

INLINE int thread_index() { return emulator::block->thread->index; }
INLINE int block_index() { return emulator::block->index; }
INLINE int block_threads() { return emulator::block->launch.threads; }
INLINE int grid_blocks() { return emulator::block->launch.blocks; }

INLINE void block_barrier() {
    if (!emulator::is_left_out(__func__)) emulator::block->meet(0, 0, false);
}

INLINE bool block_any(bool value) { return emulator::block->meet(0, 0, value); }
INLINE uint8_t *dynamic_shared() { return emulator::block->shared_at(0, 0); }

INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)((const uint8_t *)pointer - dynamic_shared());
}

INLINE void wait_for_previous_kernel() {
    if (!emulator::is_left_out(__func__)) emulator::block->wait_for_previous_kernel();
}

INLINE void start_next_kernel() {} /* the emulator has started it already */

/* Warps, and the tensor cores: see warp.cpp. */

void warp_barrier();
uint32_t shuffle(uint32_t value, int lane);
uint32_t warp_ballot(bool value);
uint32_t warp_max(uint32_t value);
void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1);
void load_matrices(uint32_t *b, uint32_t address);

INLINE uint32_t shuffle_xor(uint32_t value, int mask) {
    return shuffle(value, thread_index() ^ mask);
}
INLINE uint32_t warp_min(uint32_t value) { return ~warp_max(~value); }

/* Arithmetic */

INLINE float as_float(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t as_uint(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float from_f16(uint32_t bits) {
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? as_float((exponent + 112) << 23 | fraction << 13)
                                : (float)fraction * 0x1p-24F;
    return bits & 0x8000 ? -size : size;
}

INLINE uint32_t to_f16(float value) {
    if (isnan(value)) return 0x7FFF;
    uint32_t sign = as_uint(value) >> 16 & 0x8000;
    if (fabsf(value) >= 65520) return sign | 0x7C00;
    int exponent = max((int)(as_uint(value) >> 23 & 255) - 127, -14);
    return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(value), 10 - exponent)));
}

INLINE int add_byte_products(uint32_t a, uint32_t b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (int8_t)(a >> i) * (int8_t)(b >> i);
    return sum;
}

INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= (uint32_t)(uint8_t)(bytes >> 8 * (picks >> 4 * i & 7)) << 8 * i;
    return picked;
}

#define HAS_BF16_CONVERSION

INLINE uint32_t round_to_bf16(float value) {
    uint32_t bits = as_uint(value);
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE uint32_t to_bf16_pair(float low, float high) {
    return round_to_bf16(low) | round_to_bf16(high) << 16;
}

uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c);

INLINE uint32_t repeat_half(uint32_t pair, int half) {
    return (pair >> 16 * half & 0xFFFF) * 0x10001;
}
INLINE float min_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fminf(a, b); }
INLINE float max_or_nan(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmaxf(a, b); }
INLINE float flush_to_zero(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }
INLINE float approximate_exp2(float x) { return flush_to_zero(exp2f(flush_to_zero(x))); }
INLINE float approximate_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }

/* Memory. One thread runs at a time, so all is atomic and in order. */

INLINE uint4 stream_16(const void *from) { return *(const uint4 *)from; }
template <class T> T load_coherent(const T *from) { return *from; }
INLINE void device_fence() {}
INLINE int atomic_add(int *counter, int amount) {
    return std::exchange(*counter, *counter + amount);
}

INLINE uint32_t atomic_count(uint32_t *counter, uint32_t last) {
    return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

/* It touches both ends, for ASan to see. */
INLINE void prefetch_to_l2(const uint8_t *from, int bytes) {
    if ((uintptr_t)from % 16 || bytes % 16) emulator::fail("a prefetch is misaligned");
    const volatile uint8_t *ends = from;
    (void)(ends[0] + ends[bytes - 1]);
}

INLINE void copy_16(uint32_t to, const void *from, bool wanted) {
    if (!wanted) return;
    emulator::block->start({to, from, 16});
    emulator::block->thread->copies.open.push_back({to, from, 16});
}

INLINE void commit_copies() { emulator::block->thread->copies.commit(); }

template <int PENDING> void wait_for_copies() {
    if (emulator::is_left_out(__func__)) return;
    for (const emulator::Copy &copy : emulator::block->thread->copies.take(PENDING))
        emulator::block->land(copy, true);
}

template <class T> void pin(T &) {}

#endif
