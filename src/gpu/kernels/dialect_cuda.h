/* The kernels' words, in CUDA. dialect_opencl.h says what each means, and ptx.cuh has most. */
#include "gpu/cuda/ptx.cuh"

#define KERNEL_FOR(blocks) CUDA_KERNEL(MK_GPU_THREADS, blocks)
#define GLOBAL
#define LOCAL

#define HAS_LANE_EXCHANGE
INLINE float exchange_lanes(float value, int mask) {
    return as_float(shuffle_xor(as_uint(value), mask));
}
