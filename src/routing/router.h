#ifndef MK_ROUTING_ROUTER_H
#define MK_ROUTING_ROUTER_H

#include "layer/layer.h"

moekit_status mk_check_router(const moekit_layer *layer, int kind, moekit_error *error);

/* Like moekit_route(), but on the CPU it also writes the logits, unless `logits` is NULL. */
moekit_status mk_route(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                       const int32_t *token_ids, int64_t tokens, float *logits, int32_t *ids,
                       float *weights, moekit_error *error);

#endif
