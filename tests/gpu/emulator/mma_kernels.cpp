#include "ptx.h"

#include "gpu/cuda/mma.cu"

#define ADD_LAYOUT(name, ...) ADD_KERNEL(mma_small_##name) ADD_KERNEL(mma_large_##name)
MK_CUDA_LAYOUTS(ADD_LAYOUT)
