#ifndef MK_EXPERTS_EXPERTS_H
#define MK_EXPERTS_EXPERTS_H

#include "layer/layer.h"

/* moekit_experts() for arguments that have been checked, even if the layer has a device. */
moekit_status mk_experts_on_cpu(const moekit_layer *layer, moekit_workspace *workspace,
                                moekit_experts_part part, const float *x, int64_t tokens,
                                const int32_t *ids, const float *weights, int64_t top_k, float *y,
                                moekit_error *error);

#endif
