#include "../declarations.h"
#include "gpu/cuda_api.h"
#include <cuda.h>

MK_CUDA_CONSTANTS(SAME_CONSTANT)
MK_CUDA_FUNCTIONS(SAME_FUNCTION)
