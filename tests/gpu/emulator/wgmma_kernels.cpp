#include "ptx_hopper.h"

#include "gpu/cuda/wgmma.cu"

#define ADD_LAYOUT(name, ...) ADD_KERNEL(wgmma_##name)
MK_CUDA_LAYOUTS(ADD_LAYOUT)
