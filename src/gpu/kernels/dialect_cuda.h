/* The kernels' words, in CUDA. dialect_opencl.h says what each means. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#include <stdint.h>

#define KERNEL_FOR(blocks) extern "C" __global__ __launch_bounds__(MK_GPU_THREADS, blocks) void
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(32)
#define CONSTANT static __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE void block_barrier() { __syncthreads(); }

INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t as_uint(float value) { return __float_as_uint(value); }
INLINE float from_f16(uint32_t bits) { return __half2float(__ushort_as_half((uint16_t)bits)); }

INLINE uint32_t to_bf16_pair(float low, float high) {
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

INLINE int add_byte_products(uint32_t a, uint32_t b, int sum) {
    return __dp4a((int)a, (int)b, sum);
}

INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
    return __byte_perm(low, high, picks);
}

#define HAS_LANE_EXCHANGE
INLINE float exchange_lanes(float value, int mask) { return __shfl_xor_sync(~0U, value, mask); }

#define HAS_TENSOR_CORES
namespace wmma = nvcuda::wmma;

struct tensor_sums {
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> parts[2][2];
};

INLINE void clear_tensor(tensor_sums *sums) {
    UNROLL for (int i = 0; i < 4; i++) wmma::fill_fragment(sums->parts[i / 2][i % 2], 0.0F);
}

INLINE void multiply_tensor(tensor_sums *sums, const uint32_t *tokens, const uint32_t *rows,
                            int words, int stride) {
    UNROLL for (int word = 0; word < words; word += 8) {
        wmma::fragment<wmma::matrix_a, 16, 16, 16, __nv_bfloat16, wmma::row_major> a[2];
        wmma::fragment<wmma::matrix_b, 16, 16, 16, __nv_bfloat16, wmma::col_major> b[2];
        UNROLL for (int i = 0; i < 2; i++) {
            int at = 16 * i * stride + word;
            wmma::load_matrix_sync(a[i], (const __nv_bfloat16 *)(tokens + at), 2 * stride);
            wmma::load_matrix_sync(b[i], (const __nv_bfloat16 *)(rows + at), 2 * stride);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            auto &part = sums->parts[i / 2][i % 2];
            wmma::mma_sync(part, a[i / 2], b[i % 2], part);
        }
    }
}

INLINE void store_tensor(const tensor_sums *sums, uint32_t *results, int stride) {
    UNROLL for (int i = 0; i < 4; i++) {
        float *corner = (float *)results + 16 * (i / 2 * stride + i % 2);
        wmma::store_matrix_sync(corner, sums->parts[i / 2][i % 2], stride, wmma::mem_row_major);
    }
}
