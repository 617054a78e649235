/* Which kernels the CUDA back end takes for a call, and how it cuts up their work. */
#ifndef MK_GPU_CUDA_TILING_H
#define MK_GPU_CUDA_TILING_H

#include "gpu/driver.h"

enum mk_cuda_form { MK_CUDA_GEMV, MK_CUDA_MMA, MK_CUDA_WGMMA, MK_CUDA_FORMS };

/* As MOEKIT_CUDA_DISABLE names them. */
extern const char *const mk_cuda_form_names[MK_CUDA_FORMS];

struct mk_cuda_tiling {
    enum mk_cuda_form form;

    /* GEMM. Both shrink if shared memory is short. The tile's size also picks mma's kernel. */
    int tile_tokens, stages;

    /* GEMV */
    int gate_up_warps;    /* that share a panel's columns */
    int down_parts;       /* the same, for each request */
    int prefetch_percent; /* of the second-level cache, for down's weights */
};

/* A device's. */
struct mk_cuda_choices {
    bool usable[MK_CUDA_FORMS];
    const struct mk_cuda_tiling *forced; /* for the self-check, the tests and the sweep; or NULL */
};

/* For `requests` over `experts`. `gemv_tokens` is the call's tokens, or 0 if a GEMV cannot take it.
 */
struct mk_cuda_tiling mk_cuda_choose_tiling(const struct mk_cuda_choices *choices,
                                            const struct mk_gpu_properties *properties,
                                            const struct mk_cuda_experts *weights,
                                            int64_t gemv_tokens, int64_t requests, int64_t experts);

/* How one multiplication of a tiling is launched. */
struct mk_cuda_gemm_shape {
    enum mk_kernel kernel;
    int row_tiles, threads; /* of a block */
    int stages, stage_bytes, shared_bytes;
};

struct mk_cuda_gemm_shape mk_cuda_shape_of(const struct mk_cuda_tiling *tiling,
                                           const struct mk_gpu_properties *properties,
                                           const struct mk_cuda_matrix *matrix);

#endif
