/* Top-k routing for one token: from its logits to its experts and their routing weights. */
#include "routing/top_k.h"

#include "base/numbers.h"
#include "base/vectors.h"

void mk_score_token(const moekit_routing *routing, const float *logits, float *scores,
                    float *selection_scores) {
    int64_t experts = routing->experts;
    float temperature = routing->temperature;
    float cap = routing->logit_cap;
    for (int64_t e = 0; e < experts; e++) scores[e] = logits[e] / temperature;
    for (int64_t e = 0; cap != 0 && e < experts; e++)
        scores[e] = cap * tanhf(logits[e] / cap) / temperature;
    if (routing->bias_on_logits) memcpy(selection_scores, scores, experts * sizeof *scores);
    if (routing->score == MOEKIT_SCORE_SOFTMAX) mk_softmax(scores, experts);
    for (int64_t e = 0; routing->score == MOEKIT_SCORE_SIGMOID && e < experts; e++)
        scores[e] = mk_sigmoid(scores[e]);
    for (int64_t e = 0; routing->score == MOEKIT_SCORE_SQRT_SOFTPLUS && e < experts; e++)
        scores[e] = sqrtf(scores[e] > 20 ? scores[e] : log1pf(expf(scores[e])));
    if (!routing->bias_on_logits) memcpy(selection_scores, scores, experts * sizeof *scores);
    if (routing->correction_bias)
        mk_add_scaled(selection_scores, 1, routing->correction_bias, mk_candidates(routing));
}

/* The best of the values offered so far, best first. Ties go to the one offered first, and NaN
 * counts as the lowest of all, so the list always fills with distinct ids. */
struct ranking {
    float *values;
    int32_t *ids;
    int64_t count, capacity;
};

static void offer(struct ranking *best, float value, int64_t id) {
    if (best->count == best->capacity && !(value > best->values[best->count - 1])) return;
    if (isnan(value)) value = -INFINITY;
    if (best->count < best->capacity) best->count++;
    int64_t place = best->count - 1;
    for (; place > 0 && value > best->values[place - 1]; place--) {
        best->values[place] = best->values[place - 1];
        best->ids[place] = best->ids[place - 1];
    }
    best->values[place] = value;
    best->ids[place] = (int32_t)id;
}

static float group_value(const moekit_routing *routing, const float *selection_scores,
                         int64_t size) {
    float values[2] = {0};
    int32_t ids[2];
    struct ranking best = {values, ids, 0, routing->group_score == MOEKIT_GROUP_BEST ? 1 : 2};
    for (int64_t e = 0; e < size; e++) offer(&best, selection_scores[e], e);
    return values[0] + values[1];
}

static void choose_groups(const moekit_routing *routing, struct mk_token_scores token) {
    memset(token.eligible, !routing->groups, routing->experts);
    if (!routing->groups) return;
    int64_t size = mk_candidates(routing) / routing->groups;
    float *scratch = token.selection_scores + routing->experts;
    struct ranking best = {scratch, (int32_t *)scratch + routing->groups, 0, routing->groups_used};
    for (int64_t g = 0; g < routing->groups; g++)
        offer(&best, group_value(routing, token.selection_scores + g * size, size), g);
    for (int64_t i = 0; i < best.count; i++)
        memset(token.eligible + best.ids[i] * size, true, size);
}

/* Returns a threshold that at least `count` of the values reach, and usually few more. Values below
 * it can be skipped at once. Inserting each into the ranking would cost mispredicted branches. */
static float floor_of_best(const float *values, int64_t total, int64_t count) {
    float maxima[MK_REDUCTION_LANES];
    mk_lane_maxima(values, total, maxima);
    int32_t reaching[MK_REDUCTION_LANES] = {0};
    for (int j = 0; j < MK_REDUCTION_LANES; j++)
        for (int i = 0; i < MK_REDUCTION_LANES; i++) reaching[i] += maxima[j] >= maxima[i];
    for (int i = 0; i < MK_REDUCTION_LANES; i++)
        maxima[i] = reaching[i] >= count ? maxima[i] : -INFINITY;
    float least = -INFINITY;
    for (int i = 0; i < MK_REDUCTION_LANES; i++) least = maxima[i] > least ? maxima[i] : least;
    return least;
}

void mk_pick_eligible(const moekit_routing *routing, struct mk_token_scores token, int64_t count,
                      int32_t *ids, float *selection_scores) {
    struct ranking chosen = {selection_scores, ids, 0, count};
    int64_t experts = mk_candidates(routing);
    bool all_eligible = !memchr(token.eligible, false, experts);
    float least = all_eligible ? floor_of_best(token.selection_scores, experts, count) : -INFINITY;
    for (int64_t e = 0; e < experts; e++)
        if (!(token.selection_scores[e] < least) && token.eligible[e])
            offer(&chosen, token.selection_scores[e], e);
}

/* Returns the softmax of slot k's logit among those that are close to it, leaving out the earlier
 * slots' experts. */
static float sparsemixer_score(const moekit_routing *routing, const float *logits,
                               const int32_t *ids, int64_t k) {
    float own = logits[ids[k]];
    double sum = 0;
    for (int64_t e = 0; e < routing->experts; e++) {
        bool left_out = (own - logits[e]) / fmaxf(fabsf(logits[e]), own) > 2 * routing->jitter;
        for (int64_t j = 0; !left_out && j < k; j++) left_out = ids[j] == e;
        if (!left_out) sum += expf(logits[e] - own);
    }
    return (float)(1 / sum);
}

void mk_slot_scores(const moekit_routing *routing, const float *scores, const int32_t *ids,
                    float *slot_scores) {
    bool top_k_softmax = routing->score == MOEKIT_SCORE_WINNERS_SOFTMAX;
    float empty = top_k_softmax ? -INFINITY : 0;
    for (int64_t k = 0; k < routing->top_k; k++)
        slot_scores[k] = ids[k] < 0 ? empty : scores[ids[k]];
    if (top_k_softmax) mk_softmax(slot_scores, routing->top_k);
    for (int64_t k = 0; routing->score == MOEKIT_SCORE_SPARSEMIXER && k < routing->top_k; k++)
        if (ids[k] >= 0) slot_scores[k] = sparsemixer_score(routing, scores, ids, k);
}

void mk_routing_weights(const moekit_routing *routing, const float *scores, const int32_t *ids,
                        float *weights) {
    mk_slot_scores(routing, scores, ids, weights);
    float sum = 0;
    for (int64_t k = 0; k < routing->top_k; k++) sum += weights[k];
    float divisor = routing->renormalize ? sum + mk_renormalize_epsilon(routing) : 1;
    for (int64_t k = 0; k < routing->top_k; k++)
        weights[k] = ids[k] < 0 ? 0 : weights[k] / divisor * routing->scale;
}

int64_t mk_route_scratch(const moekit_routing *routing) {
    return mk_round_up(3 * routing->experts + 2 * routing->groups, 16);
}

void mk_route_token(const moekit_routing *routing, const float *logits, int32_t token_id,
                    float *scratch, int32_t *ids, float *weights) {
    struct mk_token_scores token = mk_token_scores(routing, scratch);
    mk_score_token(routing, logits, token.scores, token.selection_scores);
    if (routing->token_experts) {
        memcpy(ids, routing->token_experts + token_id * routing->top_k,
               routing->top_k * sizeof *ids);
    } else {
        choose_groups(routing, token);
        mk_pick_eligible(routing, token, mk_winners(routing), ids, weights);
        for (int64_t i = 0; i < routing->fixed_experts; i++)
            ids[mk_winners(routing) + i] = (int32_t)(mk_candidates(routing) + i);
    }
    mk_routing_weights(routing, token.scores, ids, weights);
}
