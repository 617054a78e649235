/* A workspace's memory for calls on a device. */
#ifndef MK_GPU_SCRATCH_H
#define MK_GPU_SCRATCH_H

#include "gpu/device.h"
#include "options/workspace.h"

/* The buffer begins with this many zeros, for counters that kernels leave at zero again. */
enum { MK_SCRATCH_ZEROS = 256 };

/* Takes the arrays that `object` needs for this many tokens. It runs to measure, then to place. */
typedef void mk_cut_for(void *object, int64_t tokens, struct mk_cutter *cutter);

/* How many of `tokens` a call takes at once. */
int64_t mk_device_chunk(mk_cut_for *cut, void *object, int64_t tokens);

/* Cuts `object` out of the workspace's buffer, which grows if it must. Its contents are not kept.
 * A buffer that a graph has captured stays where it is until the workspace is freed. */
moekit_status mk_device_carve(moekit_workspace *workspace, struct mk_stream on, bool capturing,
                              mk_cut_for *cut, void *object, int64_t tokens, moekit_error *error);

#endif
