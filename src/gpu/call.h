#ifndef MK_GPU_CALL_H
#define MK_GPU_CALL_H

#include "gpu/placement.h"

/* Copies a caller's call and its rule, and refuses what cannot be done. Afterwards `top_k` is the
 * number that the experts take, and arrays that the call does not use are absent. */
moekit_status mk_call_read(const moekit_layer *layer, const moekit_device_call *given,
                           moekit_device_call *call, moekit_resident_rule *rule,
                           moekit_error *error);

#endif
