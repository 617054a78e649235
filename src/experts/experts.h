#ifndef MK_EXPERTS_EXPERTS_H
#define MK_EXPERTS_EXPERTS_H

#include "layer/layer.h"

/* Runs moekit_experts() on the CPU, even if the layer has a device. The arguments have been
 * checked. */
moekit_status mk_experts_on_cpu(const moekit_layer *layer, moekit_workspace *workspace,
                                moekit_experts_part part, const float *x, int64_t tokens,
                                const int32_t *ids, const float *weights, int64_t top_k, float *y,
                                moekit_error *error);

#endif
