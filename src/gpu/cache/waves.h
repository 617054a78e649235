/* The routed experts of a layer in a device cache. The device computes them in waves: first those
 * that it holds, and then those that a prompt streams, half a window at a time. While it multiplies
 * one wave the next is being uploaded, and the CPU computes the remaining experts. */
#ifndef MK_GPU_CACHE_WAVES_H
#define MK_GPU_CACHE_WAVES_H

#include "gpu/pass.h"

/* Takes the place of the back end's `route` and of mk_run_pass(), for a pass of routed experts
 * alone. Their weighted sums go to `y`, in f32. */
moekit_status mk_run_waves(struct mk_device_pass *pass, moekit_device_array y, moekit_error *error);

#endif
