/* The experts of one pass: the back end's share, the CPU's, and the sum of both. */
#ifndef MK_GPU_PASS_H
#define MK_GPU_PASS_H

#include "gpu/backend.h"

/* Where a chunk's result goes. With a residual, `y` is the streams, which it is added to. */
struct mk_destination {
    moekit_device_array y;
    enum mk_gpu_type type;
    const moekit_residual *residual;
    moekit_device_array gates, next_weight, next_normed;
};

void mk_cut_pass(struct mk_device_pass *pass, bool has_residual, int64_t tokens,
                 struct mk_cutter *cutter);

/* Follows the back end's `route`. */
moekit_status mk_run_pass(struct mk_device_pass *pass, const struct mk_destination *to,
                          moekit_error *error);

/* Writes `summed` plus `addend`, which may be absent. Without `summed` it adds up the pass's
 * `outputs`. */
moekit_status mk_combine(const struct mk_device_pass *pass, moekit_device_array summed,
                         moekit_device_array addend, const struct mk_destination *to,
                         moekit_error *error);

#endif
