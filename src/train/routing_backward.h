#ifndef MK_TRAIN_ROUTING_BACKWARD_H
#define MK_TRAIN_ROUTING_BACKWARD_H

#include <moekit/layer.h>

/* moekit_route_backward() for one token and a completed rule. */
void mk_route_token_backward(const moekit_routing *routing, const float *logits, const int32_t *ids,
                             const float *dweights, float *dlogits);

/* The logarithm of the sum of exp(logit / temperature). */
double mk_log_sum_exp(const float *logits, int64_t count, double temperature);

/* Refuses a rule that mk_route_token_backward() does not follow. */
moekit_status mk_check_routing_backward(const moekit_routing *routing, moekit_error *error);

#endif
