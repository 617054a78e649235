/* Routing that favours resident experts, which are those in memory. It trades accuracy for fewer
 * reads, so it applies only where you pass a rule. Hand the ids and weights to moekit_experts(). */
#ifndef MOEKIT_RESIDENT_H
#define MOEKIT_RESIDENT_H

#include <moekit/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The bonus comes first, and is capped at 40. It multiplies the score and not the correction
 * bias, or is added to the logit where logits select. It affects neither the choice of groups
 * nor the routing weights. A layer that routes by token id can only skip.
 *
 * After skipping, the remaining weights are renormalised, with their sum held to at least 2^-14.
 * In a model that does not renormalise, they are scaled to the total that all picks had. */
typedef struct moekit_resident_rule {
    size_t size;
    /* If above 0, resident experts are selected as if their scores were multiplied by
     * exp(bonus). */
    float bonus;
    /* If above 0, a chosen expert that is not resident is dropped when its score is less than this
     * fraction of the sum of the token's chosen scores. */
    float skip_below;
    int64_t protect;    /* how many of a token's best picks are never changed */
    int64_t exact_tail; /* how many of the call's last tokens ignore the rule */
    /* [experts], or NULL for what the layer has in memory as the call begins. */
    const bool *resident;
} moekit_resident_rule;

static inline moekit_resident_rule moekit_default_resident_rule(void) {
    moekit_resident_rule rule;
    memset(&rule, 0, sizeof rule);
    rule.size = sizeof rule;
    rule.protect = 3;
    return rule;
}

/* How much a resident rule has changed the routing. Each call adds to the counts. */
typedef struct moekit_departure {
    size_t size;
    int64_t tokens, changed_tokens;
    int64_t picks;             /* experts that routing without the rule would have chosen */
    int64_t replaced, skipped; /* picks that went to another expert, or were dropped */
    /* The sum over tokens of the fraction of the routing weight that those picks would have had. */
    double lost_weight;
} moekit_routing_stats;

static inline moekit_routing_stats moekit_default_routing_stats(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_routing_stats);
}

/* Their earlier names. */
typedef moekit_routing_stats moekit_departure;
static inline moekit_departure moekit_default_departure(void) {
    return moekit_default_routing_stats();
}

/* moekit_route() under a rule. `routing_stats` may be NULL. */
MOEKIT_API moekit_status moekit_route_resident(
    const moekit_layer *layer, moekit_workspace *workspace, const moekit_resident_rule *rule,
    const float *x, const int32_t *token_ids, int64_t tokens, int32_t *ids, float *weights,
    moekit_routing_stats *routing_stats, moekit_error *error);

/* moekit_route_logits() under a rule, whose `resident` must not be NULL. */
MOEKIT_API moekit_status moekit_route_logits_resident(
    const moekit_routing *routing, moekit_workspace *workspace, const moekit_resident_rule *rule,
    const float *logits, const int32_t *token_ids, int64_t tokens, int32_t *ids, float *weights,
    moekit_routing_stats *routing_stats, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
