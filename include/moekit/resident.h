/* Routing that favours the experts that are in memory. It trades accuracy for fewer reads, so no
 * call but these two ever applies it. Hand their ids and weights to moekit_experts(). */
#ifndef MOEKIT_RESIDENT_H
#define MOEKIT_RESIDENT_H

#include <moekit/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct moekit_resident_rule {
    size_t size;
    float bonus;          /* above 0: resident experts' scores rank as if times exp(bonus) */
    float skip_below;     /* above 0: absent experts with less than this share of the scores go */
    int64_t protect;      /* each token's best picks, which neither rule touches */
    int64_t exact_tail;   /* the last tokens of the call, which are routed plainly */
    const bool *resident; /* [experts]; NULL: what the layer has in memory as the call begins */
} moekit_resident_rule;

static inline moekit_resident_rule moekit_default_resident_rule(void) {
    moekit_resident_rule rule;
    memset(&rule, 0, sizeof rule);
    rule.size = sizeof rule;
    rule.protect = 3;
    return rule;
}

/* How far routing has departed from the plain rule. Calls add to it. */
typedef struct moekit_departure {
    size_t size;
    int64_t tokens, changed_tokens;
    int64_t picks;             /* of plain routing */
    int64_t replaced, skipped; /* of those: given to another expert, or left empty */
    double lost_weight;        /* the share of each token's plain weights that they had, summed */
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

/* moekit_route_logits() under a rule, which must list what is resident. */
MOEKIT_API moekit_status moekit_route_logits_resident(
    const moekit_routing *routing, moekit_workspace *workspace, const moekit_resident_rule *rule,
    const float *logits, const int32_t *token_ids, int64_t tokens, int32_t *ids, float *weights,
    moekit_routing_stats *routing_stats, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
