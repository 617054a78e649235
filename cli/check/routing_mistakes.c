/* Mistakes between the router's logits and the routing weights. */
#include "check/mistakes.h"
#include "routing/top_k.h"

static bool drop_scale(moekit_routing *routing) {
    float scale = routing->scale;
    routing->scale = 1;
    return scale != 1;
}

static bool square_scale(moekit_routing *routing) {
    routing->scale *= routing->scale;
    return routing->scale != 1 && isfinite(routing->scale);
}

/* A softmax over the top k is a softmax over all, renormalised. */
static void spell_out_softmax(moekit_routing *routing) {
    if (routing->score != MOEKIT_SCORE_WINNERS_SOFTMAX) return;
    routing->score = MOEKIT_SCORE_SOFTMAX;
    routing->renormalize = true;
}

static bool skip_renormalizing(moekit_routing *routing) {
    spell_out_softmax(routing);
    bool renormalized = routing->renormalize;
    routing->renormalize = false;
    return renormalized;
}

static bool add_renormalizing(moekit_routing *routing) {
    bool renormalized = routing->renormalize;
    routing->renormalize = true;
    return !renormalized;
}

static bool replace_score(moekit_routing *routing, moekit_score right, moekit_score wrong) {
    spell_out_softmax(routing);
    bool applies = routing->score == right;
    routing->score = wrong;
    return applies;
}

static bool sigmoid_for_softmax(moekit_routing *routing) {
    return replace_score(routing, MOEKIT_SCORE_SOFTMAX, MOEKIT_SCORE_SIGMOID);
}

static bool bare_sigmoid_for_softmax(moekit_routing *routing) {
    return sigmoid_for_softmax(routing) && skip_renormalizing(routing);
}

static bool softmax_for_sigmoid(moekit_routing *routing) {
    return replace_score(routing, MOEKIT_SCORE_SIGMOID, MOEKIT_SCORE_SOFTMAX);
}

static bool sigmoid_for_softplus(moekit_routing *routing) {
    return replace_score(routing, MOEKIT_SCORE_SQRT_SOFTPLUS, MOEKIT_SCORE_SIGMOID);
}

/* Another score function may choose other experts. Where theirs are known, those count. */
static moekit_status choose_experts(const struct sample *s, const moekit_routing *routing,
                                    int64_t i, moekit_error *error) {
    const struct comparison *c = s->comparison;
    int32_t *ids = s->other_ids + i * s->top_k;
    memcpy(ids, s->ids + i * s->top_k, s->top_k * sizeof *ids);
    if (c->their_ids.data || routing->score == c->job.info.score) return MOEKIT_OK;
    const int32_t *token_ids = c->job.token_ids.data;
    return moekit_route_logits(routing, s->workspace, logits_of(c, s->tokens[i]),
                               token_ids ? token_ids + s->tokens[i] : NULL, 1, ids,
                               s->other_weights + i * s->top_k, error);
}

static moekit_status edit_routing(const struct mistake *mistake, const struct sample *s,
                                  struct trial *trial, moekit_error *error) {
    moekit_routing routing = *moekit_layer_routing(s->layer);
    trial->made = mistake->edit_routing(&routing);
    if (!trial->made) return MOEKIT_OK;
    for (int64_t i = 0; i < s->count; i++) {
        MK_TRY(choose_experts(s, &routing, i, error));
        mk_score_token(&routing, logits_of(s->comparison, s->tokens[i]), s->scores,
                       s->selection_scores);
        mk_routing_weights(&routing, s->scores, s->other_ids + i * s->top_k,
                           s->other_weights + i * s->top_k);
    }
    return moekit_experts(s->layer, s->workspace, MOEKIT_ALL_EXPERTS, s->x, s->count, s->other_ids,
                          s->other_weights, s->top_k, s->y, error);
}

static moekit_status leak_bias(const struct mistake *mistake, const struct sample *s,
                               struct trial *trial, moekit_error *error) {
    (void)mistake;
    const moekit_routing *routing = moekit_layer_routing(s->layer);
    trial->made = routing->correction_bias && !routing->bias_on_logits;
    for (int64_t i = 0; trial->made && i < s->count; i++) {
        mk_score_token(routing, logits_of(s->comparison, s->tokens[i]), s->scores,
                       s->selection_scores);
        mk_routing_weights(routing, s->selection_scores, s->ids + i * s->top_k, s->other_weights);
        MK_TRY(sample_combine(s, i, s->other_weights, error));
    }
    return MOEKIT_OK;
}

#define BY(edit) edit_routing, .edit_routing = edit

const struct mistake routing_mistakes[] = {
    {"scale-dropped", "the routed scale is dropped", BY(drop_scale)},
    {"scale-twice", "the routed scale is applied twice", BY(square_scale)},
    {"renormalizing-missing",
     "renormalising is flipped: the weights must be renormalised, and are not",
     BY(skip_renormalizing)},
    {"renormalizing-added",
     "renormalising is flipped: the weights are renormalised, and must not be",
     BY(add_renormalizing)},
    {"bias-in-weights",
     "the correction bias has leaked into the routing weights: it only selects the experts",
     .make = leak_bias},
    {"sigmoid-for-softmax", "the router scores by a sigmoid, and must by a softmax",
     BY(sigmoid_for_softmax)},
    {"sigmoid-for-softmax",
     "the router scores by a sigmoid with no renormalising, and must by a softmax",
     BY(bare_sigmoid_for_softmax)},
    {"softmax-for-sigmoid", "the router scores by a softmax, and must by a sigmoid",
     BY(softmax_for_sigmoid)},
    {"sigmoid-for-softplus", "the router scores by a sigmoid, and must by sqrt(softplus)",
     BY(sigmoid_for_softplus)},
    {0},
};
