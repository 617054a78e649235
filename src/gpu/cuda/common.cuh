/* What all kernels of this back end use. */
#ifndef MK_GPU_CUDA_COMMON_CUH
#define MK_GPU_CUDA_COMMON_CUH

/* The portable kernels' files include nothing, so their order matters. */
/* clang-format off */
#include "gpu/kernels/dialect_cuda.h"
#include "format/constants.h"
#include "gpu/kernels/contract.h"
#include "gpu/kernels/bf16.h"
#include "gpu/kernels/common.h"
#include "gpu/cuda/contract.h"
/* clang-format on */

using u32 = uint32_t;

/* A lane's place in a fragment: g and c in the comment on mma(). */
INLINE int fragment_row() { return lane_index() / 4; }
INLINE int fragment_column() { return lane_index() % 4; }

/* The shuffle shows the compiler that all lanes agree, so it can use the warp's own registers. */
INLINE int uniform(int value) { return (int)shuffle(value, 0); }
INLINE float from_lane(float value, int lane) { return as_float(shuffle(as_uint(value), lane)); }

INLINE float warp_sum(float value) {
    UNROLL for (int mask = MK_GPU_LANES / 2; mask; mask /= 2) value += exchange_lanes(value, mask);
    return value;
}

INLINE float low_bf16(u32 pair) { return as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return as_float(pair & 0xFFFF0000U); }

/* A kernel lets the next one start only after its own wait. So before it waits, a kernel may read
 * everything but what the kernel just before it writes. */
INLINE void follow_previous_kernel() {
    wait_for_previous_kernel();
    start_next_kernel();
}

/* True in the one block of `blocks` that gets here last, which then sees what all have written. */
INLINE bool is_last_to_arrive(u32 *arrivals, int blocks) {
    bool last = false;
    block_barrier();
    if (thread_index() == 0) {
        device_fence();
        last = atomic_count(arrivals, blocks - 1) == (u32)blocks - 1;
        device_fence();
    }
    return block_any(last);
}

/* Within 128 columns, the tensor cores give lane c positions 2c and 2c + 1 of every 8. Weights are
 * packed so that these are the neighbouring columns 32c to 32c + 31, which need only one or two
 * scales. A GEMM's activations are stored by position to match. */
INLINE int position_of_column(int column) {
    return (column & ~126) | (column & 30) << 2 | (column & 96) >> 4;
}

INLINE int column_at_position(int position) {
    return (position & ~126) | (position & 120) >> 2 | (position & 6) << 4;
}

#endif
