/* A residual on a device: its weights, and reading the streams. Writing them is part of combining.
 */
#ifndef MK_GPU_RESIDUAL_H
#define MK_GPU_RESIDUAL_H

#include "gpu/matmul.h"
#include "residual/residual.h"

moekit_status mk_adopt_residual(moekit_residual *residual, moekit_error *error);
void mk_release_residual(moekit_residual *residual);

struct mk_gpu_streams mk_streams_of(const moekit_residual *residual);

struct mk_device_reading {
    struct mk_device_rows normed, low;
    moekit_device_array gated_streams;
};

struct mk_device_reading mk_cut_reading(const moekit_residual *residual, int64_t tokens,
                                        struct mk_cutter *cutter);

/* moekit_residual_read() with arrays on the device. */
moekit_status mk_read_streams(struct mk_stream on, const moekit_residual *residual,
                              const struct mk_device_reading *reading, moekit_device_array streams,
                              moekit_device_array carried, int64_t tokens, moekit_device_array x,
                              moekit_device_array gates, moekit_error *error);

/* The same with arrays on the host. */
moekit_status mk_read_host_streams(const moekit_residual *residual, moekit_workspace *workspace,
                                   const float *streams, const float *carried, int64_t tokens,
                                   float *x, float *gates, moekit_error *error);

#endif
