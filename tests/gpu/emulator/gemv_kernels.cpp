#include "ptx.h"

#include "gpu/cuda/gemv.cu"

MK_CUDA_GEMV_KERNELS(ADD_KERNEL)
