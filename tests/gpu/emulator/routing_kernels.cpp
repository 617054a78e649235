#include "ptx.h"

#include "gpu/cuda/routing.cu"

MK_CUDA_ROUTING_KERNELS(ADD_KERNEL)
