#define CL_TARGET_OPENCL_VERSION 120
#include "declarations.h"
#include "gpu/opencl_api.h"
#include <CL/cl.h>
#include <CL/cl_ext.h>

MK_OPENCL_CONSTANTS(SAME_CONSTANT)
MK_OPENCL_FUNCTIONS(SAME_FUNCTION)
