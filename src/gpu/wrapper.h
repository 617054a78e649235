/* The steps of experts/wrapper.h on a device. The call's own pass only routes. Each kind of expert
 * then has a pass to itself, since they differ in their input, their width or what follows them.
 * A layer in a device cache goes this way too, because its routed experts lie in another buffer. */
#ifndef MK_GPU_WRAPPER_H
#define MK_GPU_WRAPPER_H

#include "gpu/pass.h"

struct mk_device_wrapper {
    bool routed, shared; /* the kinds that take part; the caller sets these */
    struct mk_device_pass passes[MK_EXPERT_KINDS];
    struct mk_device_rows latent_inputs[MK_LATENT_PROJECTIONS];
    moekit_device_array z, sums[MK_EXPERT_KINDS], widened;
};

void mk_cut_wrapper(struct mk_device_wrapper *wrapper, const struct mk_device_pass *outer,
                    int64_t tokens, struct mk_cutter *cutter);

/* `outer` has the chunk's x and its routing. */
moekit_status mk_run_wrapper(struct mk_device_wrapper *wrapper, const struct mk_device_pass *outer,
                             const struct mk_destination *to, moekit_error *error);

#endif
