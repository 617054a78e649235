#ifndef MK_ROUTING_TOP_K_H
#define MK_ROUTING_TOP_K_H

#include "layer/routing_spec.h"

void mk_score_token(const moekit_routing *routing, const float *logits, float *scores,
                    float *selection_scores);

/* The scores of a token's slots, before any renormalising; 0 for an empty one. */
void mk_slot_scores(const moekit_routing *routing, const float *scores, const int32_t *ids,
                    float *slot_scores);

/* The weights of a token's slots, from all experts' scores. */
void mk_routing_weights(const moekit_routing *routing, const float *scores, const int32_t *ids,
                        float *weights);

/* In floats, for one call of mk_route_token(). */
int64_t mk_route_scratch(const moekit_routing *routing);

/* What mk_route_token() leaves in its scratch, each [experts]. */
struct mk_token_scores {
    float *scores, *selection_scores;
    bool *eligible; /* in one of the best groups */
};

static inline struct mk_token_scores mk_token_scores(const moekit_routing *routing,
                                                     float *scratch) {
    float *rest = scratch + 2 * (routing->experts + routing->groups);
    return (struct mk_token_scores){scratch, scratch + routing->experts, (bool *)rest};
}

/* The eligible experts of the highest ranks, best first, and those ranks. */
void mk_pick_eligible(const moekit_routing *routing, struct mk_token_scores token, int64_t count,
                      int32_t *ids, float *selection_scores);

void mk_route_token(const moekit_routing *routing, const float *logits, int32_t token_id,
                    float *scratch, int32_t *ids, float *weights);

#endif
