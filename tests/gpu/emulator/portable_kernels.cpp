#include "ptx.h"

#include "gpu/cuda/portable.cu"

MK_GPU_KERNELS(ADD_KERNEL)
