#ifndef MK_GPU_CUDA_SELF_CHECK_H
#define MK_GPU_CUDA_SELF_CHECK_H

#include "gpu/device.h"

/* Decides which forms of kernels a newly opened device can use, with MOEKIT_CUDA_ENABLE and
 * MOEKIT_CUDA_DISABLE. Each must then agree with the CPU on a tiny layer, since most cards have
 * never run it. */
moekit_status mk_cuda_start(moekit_device *device, moekit_error *error);

#endif
