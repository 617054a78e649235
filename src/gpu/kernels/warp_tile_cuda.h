/* A warp's tile on bf16 tensor cores, from sm_80 on. warp_tile.h has the portable twins. */
#include <cuda_bf16.h>
#include <mma.h>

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
