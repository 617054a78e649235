#include "declarations.h"
#include "gpu/cuda_api.h"
#include <cuda.h>

MK_CUDA_CONSTANTS(SAME_CONSTANT)
MK_CUDA_FUNCTIONS(SAME_FUNCTION)

#define SAME_PLACE(ours, our_field, theirs, their_field)                                           \
    _Static_assert(offsetof(struct ours, our_field) == offsetof(theirs, their_field) &&            \
                       sizeof(struct ours) == sizeof(theirs),                                      \
                   #their_field);

SAME_PLACE(mk_cu_launch_attribute, value, CUlaunchAttribute, value)
SAME_PLACE(mk_cu_launch_config, block, CUlaunchConfig, blockDimX)
SAME_PLACE(mk_cu_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
SAME_PLACE(mk_cu_launch_config, stream, CUlaunchConfig, hStream)
SAME_PLACE(mk_cu_launch_config, attributes, CUlaunchConfig, attrs)
SAME_PLACE(mk_cu_launch_config, attribute_count, CUlaunchConfig, numAttrs)
