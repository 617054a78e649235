/* Checks of a moekit_routing. src/routing carries the rule out. */
#ifndef MK_LAYER_ROUTING_SPEC_H
#define MK_LAYER_ROUTING_SPEC_H

#include "base/error.h"
#include <moekit/layer.h>

/* Refuses a rule that cannot be followed, and fills in the defaults that zeros stand for. */
moekit_status mk_routing_complete(moekit_routing *routing, moekit_error *error);

/* Copies a caller's rule and completes it. */
moekit_status mk_routing_read(moekit_routing *routing, const moekit_routing *given,
                              moekit_error *error);

/* If token ids pick the experts, refuses ids that the table has no valid row for. */
moekit_status mk_check_token_ids(const moekit_routing *routing, const int32_t *token_ids,
                                 int64_t tokens, moekit_error *error);

/* The experts that compete for a token, and how many of them it takes. Fixed experts are neither.
 */
static inline int64_t mk_candidates(const moekit_routing *routing) {
    return routing->experts - routing->fixed_experts;
}

static inline int64_t mk_winners(const moekit_routing *routing) {
    return routing->top_k - routing->fixed_experts;
}

/* It is never 0, so that scores of 0 give weights of 0 and not NaN. */
static inline float mk_renormalize_epsilon(const moekit_routing *routing) {
    return routing->renormalize_epsilon > 1e-20F ? routing->renormalize_epsilon : 1e-20F;
}

#endif
