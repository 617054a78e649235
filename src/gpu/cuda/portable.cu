/* The portable kernels, in CUDA's dialect. cmake/gpu.cmake joins the same files for OpenCL. */
/* clang-format off */
#include "gpu/kernels/dialect_cuda.h"
#if __CUDA_ARCH__ >= 800
#include "gpu/kernels/warp_tile_cuda.h"
#endif
#include "format/constants.h"
#include "gpu/kernels/contract.h"
#include "gpu/kernels/bf16.h"
#include "gpu/kernels/common.h"
#include "gpu/kernels/reduce.h"
#include "gpu/kernels/decode.h"
#include "gpu/kernels/rows.h"
#include "gpu/kernels/gemv.h"
#include "gpu/kernels/warp_tile.h"
#include "gpu/kernels/gemm.h"
#include "gpu/kernels/sort.h"
#include "gpu/kernels/scores.h"
#include "gpu/kernels/top_k.h"
#include "gpu/kernels/residual.h"
#include "gpu/kernels/wrapper.h"
#include "gpu/kernels/combine.h"
/* clang-format on */
