#ifndef MK_ROUTING_TOP_K_H
#define MK_ROUTING_TOP_K_H

#include "layer/routing_spec.h"

void mk_score_token(const moekit_routing *routing, const float *logits, float *scores,
                    float *selection_scores);

/* Gathers the score of each slot's expert, before any renormalising. An empty slot gets 0. */
void mk_slot_scores(const moekit_routing *routing, const float *scores, const int32_t *ids,
                    float *slot_scores);

/* Computes the routing weights of a token's slots from the scores of all experts. */
void mk_routing_weights(const moekit_routing *routing, const float *scores, const int32_t *ids,
                        float *weights);

/* Returns the floats of scratch that one call of mk_route_token() needs. */
int64_t mk_route_scratch(const moekit_routing *routing);

/* The arrays that mk_route_token() leaves in its scratch, each [experts]. */
struct mk_token_scores {
    float *scores, *selection_scores;
    bool *eligible; /* the expert is in one of the best groups */
};

static inline struct mk_token_scores mk_token_scores(const moekit_routing *routing,
                                                     float *scratch) {
    float *rest = scratch + 2 * (routing->experts + routing->groups);
    return (struct mk_token_scores){scratch, scratch + routing->experts, (bool *)rest};
}

/* Lists the `count` eligible experts with the highest selection scores, best first, and those
 * scores. */
void mk_pick_eligible(const moekit_routing *routing, struct mk_token_scores token, int64_t count,
                      int32_t *ids, float *selection_scores);

void mk_route_token(const moekit_routing *routing, const float *logits, int32_t token_id,
                    float *scratch, int32_t *ids, float *weights);

#endif
