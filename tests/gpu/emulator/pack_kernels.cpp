#include "ptx.h"

#include "gpu/cuda/pack.cu"

MK_CUDA_PACK_KERNELS(ADD_KERNEL)
