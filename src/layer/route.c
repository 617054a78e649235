/* The routing rule: from one token's logits to its experts and their weights. */
#include "layer/route.h"

#include "base/numbers.h"
#include "base/sized.h"
#include "base/vectors.h"

static moekit_status complete_groups(moekit_routing *routing, moekit_error *error) {
    MK_TRY(mk_check_range("the number of groups", routing->groups, 0, routing->experts, error));
    if (routing->groups <= 1) {
        routing->groups = routing->groups_used = 0;
        return MOEKIT_OK;
    }
    if (routing->experts % routing->groups)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%" PRId64 " experts do not split into %" PRId64 " equal groups",
                       routing->experts, routing->groups);
    int64_t fewest = mk_ceil_div(routing->slots, routing->experts / routing->groups);
    return mk_check_range("the number of groups used", routing->groups_used, fewest,
                          routing->groups, error);
}

moekit_status mk_routing_complete(moekit_routing *routing, moekit_error *error) {
    routing->size = sizeof *routing;
    if (routing->experts > MOEKIT_MAX_EXPERTS || routing->slots > MOEKIT_MAX_SLOTS)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%" PRId64 " experts, %" PRId64
                       " per token, are past the limits of %d and %d",
                       routing->experts, routing->slots, MOEKIT_MAX_EXPERTS, MOEKIT_MAX_SLOTS);
    MK_TRY(mk_check_range("the number of experts", routing->experts, 1, MOEKIT_MAX_EXPERTS, error));
    MK_TRY(mk_check_range("the number of experts per token", routing->slots, 1, routing->experts,
                          error));
    MK_TRY(mk_check_range("score", routing->score, 0, MOEKIT_SCORE_WINNERS_SOFTMAX, error));
    MK_TRY(mk_check_range("group_rank", routing->group_rank, 0, MOEKIT_GROUP_BEST, error));
    if (routing->token_experts)
        MK_TRY(mk_check_range("the vocabulary", routing->vocabulary, 1, INT32_MAX, error));
    if (routing->temperature == 0) routing->temperature = 1;
    if (routing->scale == 0) routing->scale = 1;
    if (!isfinite(routing->temperature) || routing->temperature < 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the router's temperature is %g, not above 0",
                       routing->temperature);
    if (!isfinite(routing->scale))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the routed scale is not finite");
    return complete_groups(routing, error);
}

moekit_status mk_routing_read(moekit_routing *routing, const moekit_routing *given,
                              moekit_error *error) {
    MK_TRY(mk_sized_read(routing, sizeof *routing, given, "routing", error));
    return mk_routing_complete(routing, error);
}

moekit_status mk_check_token_ids(const moekit_routing *routing, const int32_t *token_ids,
                                 int64_t tokens, moekit_error *error) {
    if (!routing->token_experts || tokens == 0) return MOEKIT_OK;
    if (!token_ids)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "this layer picks its experts by token id, and no token ids were given");
    for (int64_t t = 0; t < tokens; t++) {
        if (token_ids[t] < 0 || token_ids[t] >= routing->vocabulary)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "token id %d, at position %" PRId64
                           ", is outside the vocabulary of %" PRId64,
                           token_ids[t], t, routing->vocabulary);
        const int32_t *experts = routing->token_experts + token_ids[t] * routing->slots;
        for (int64_t k = 0; k < routing->slots; k++)
            MK_TRY(mk_check_range("an expert in the table by token id", experts[k], -1,
                                  routing->experts - 1, error));
    }
    return MOEKIT_OK;
}

void mk_score_token(const moekit_routing *routing, const float *logits, float *scores,
                    float *ranks) {
    int64_t experts = routing->experts;
    float temperature = routing->temperature;
    for (int64_t e = 0; e < experts; e++) scores[e] = logits[e] / temperature;
    if (routing->score == MOEKIT_SCORE_SOFTMAX) mk_softmax(scores, experts);
    for (int64_t e = 0; routing->score == MOEKIT_SCORE_SIGMOID && e < experts; e++)
        scores[e] = mk_sigmoid(scores[e]);
    for (int64_t e = 0; routing->score == MOEKIT_SCORE_SQRT_SOFTPLUS && e < experts; e++)
        scores[e] = sqrtf(scores[e] > 20 ? scores[e] : log1pf(expf(scores[e])));
    const float *bias = routing->correction_bias;
    for (int64_t e = 0; e < experts; e++) ranks[e] = bias ? scores[e] + bias[e] : scores[e];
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

static float group_value(const moekit_routing *routing, const float *ranks, int64_t size) {
    float values[2] = {0};
    int32_t ids[2];
    struct ranking best = {values, ids, 0, routing->group_rank == MOEKIT_GROUP_BEST ? 1 : 2};
    for (int64_t e = 0; e < size; e++) offer(&best, ranks[e], e);
    return values[0] + values[1];
}

static void choose_groups(const moekit_routing *routing, struct mk_token_scores token) {
    memset(token.eligible, !routing->groups, routing->experts);
    if (!routing->groups) return;
    int64_t size = routing->experts / routing->groups;
    float *room = token.ranks + routing->experts;
    struct ranking best = {room, (int32_t *)room + routing->groups, 0, routing->groups_used};
    for (int64_t g = 0; g < routing->groups; g++)
        offer(&best, group_value(routing, token.ranks + g * size, size), g);
    for (int64_t i = 0; i < best.count; i++)
        memset(token.eligible + best.ids[i] * size, true, size);
}

/* A value that `count` of these reach, and usually few more. Most are then passed over at once,
 * where moving each into the ranking and out again would cost mispredicted branches. */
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
                      int32_t *ids, float *ranks) {
    struct ranking winners = {ranks, ids, 0, count};
    int64_t experts = routing->experts;
    bool all_eligible = !memchr(token.eligible, false, experts);
    float least = all_eligible ? floor_of_best(token.ranks, experts, count) : -INFINITY;
    for (int64_t e = 0; e < experts; e++)
        if (!(token.ranks[e] < least) && token.eligible[e]) offer(&winners, token.ranks[e], e);
}

void mk_slot_scores(const moekit_routing *routing, const float *scores, const int32_t *ids,
                    float *slot_scores) {
    bool winners_softmax = routing->score == MOEKIT_SCORE_WINNERS_SOFTMAX;
    float empty = winners_softmax ? -INFINITY : 0;
    for (int64_t k = 0; k < routing->slots; k++)
        slot_scores[k] = ids[k] < 0 ? empty : scores[ids[k]];
    if (winners_softmax) mk_softmax(slot_scores, routing->slots);
}

void mk_weigh(const moekit_routing *routing, const float *scores, const int32_t *ids,
              float *weights) {
    mk_slot_scores(routing, scores, ids, weights);
    float sum = 0;
    for (int64_t k = 0; k < routing->slots; k++) sum += weights[k];
    float divisor = routing->renormalize ? sum + 1e-20F : 1;
    for (int64_t k = 0; k < routing->slots; k++)
        weights[k] = ids[k] < 0 ? 0 : weights[k] / divisor * routing->scale;
}

int64_t mk_route_scratch(const moekit_routing *routing) {
    return mk_round_up(3 * routing->experts + 2 * routing->groups, 16);
}

void mk_route_token(const moekit_routing *routing, const float *logits, int32_t token_id,
                    float *scratch, int32_t *ids, float *weights) {
    struct mk_token_scores token = mk_token_scores(routing, scratch);
    mk_score_token(routing, logits, token.scores, token.ranks);
    if (routing->token_experts) {
        memcpy(ids, routing->token_experts + token_id * routing->slots,
               routing->slots * sizeof *ids);
    } else {
        choose_groups(routing, token);
        mk_pick_eligible(routing, token, routing->slots, ids, weights);
    }
    mk_weigh(routing, token.scores, ids, weights);
}
