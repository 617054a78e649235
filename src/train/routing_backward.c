/* The backward pass of routing: from the gradient of a token's routing weights to that of its
 * logits. It takes only a few operations per logit, so every precision does them in double. */
#include "train/routing_backward.h"

#include "experts/permute.h"
#include "layer/routing_spec.h"
#include "options/workspace.h"
#include <math.h>
#include <moekit/train.h>

double mk_log_sum_exp(const float *logits, int64_t count, double temperature) {
    float most = -INFINITY;
    for (int64_t i = 0; i < count; i++) most = logits[i] > most ? logits[i] : most;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += exp(((double)logits[i] - most) / temperature);
    return most / temperature + log(sum);
}

/* A slot's score, and its derivative with respect to z = logit / temperature. A softmax's
 * denominator is treated as a constant here. */
struct score {
    double value, slope;
};

static struct score score_of(moekit_score rule, double z, double log_sum) {
    if (rule == MOEKIT_SCORE_SOFTMAX || rule == MOEKIT_SCORE_WINNERS_SOFTMAX) {
        double share = exp(z - log_sum);
        return (struct score){share, share};
    }
    double sigmoid = 1 / (1 + exp(-z));
    if (rule == MOEKIT_SCORE_SIGMOID) return (struct score){sigmoid, sigmoid / (1 + exp(z))};
    double root = sqrt(z > 20 ? z : log1p(exp(z)));
    return (struct score){root, root == 0 ? 0 : (z > 20 ? 1 : sigmoid) / (2 * root)};
}

static double log_sum_of(const moekit_routing *routing, const float *logits, const int32_t *ids) {
    if (routing->score == MOEKIT_SCORE_SOFTMAX)
        return mk_log_sum_exp(logits, routing->experts, routing->temperature);
    if (routing->score != MOEKIT_SCORE_WINNERS_SOFTMAX) return 0;
    float winners[MOEKIT_MAX_TOP_K];
    for (int64_t k = 0; k < routing->top_k; k++)
        winners[k] = ids[k] < 0 ? -INFINITY : logits[ids[k]];
    return mk_log_sum_exp(winners, routing->top_k, routing->temperature);
}

void mk_route_token_backward(const moekit_routing *routing, const float *logits, const int32_t *ids,
                             const float *dweights, float *dlogits) {
    double temperature = routing->temperature;
    double log_sum = log_sum_of(routing, logits, ids);
    struct score scores[MOEKIT_MAX_TOP_K];
    double sum = 0;
    double weighed = 0;
    for (int64_t k = 0; k < routing->top_k; k++) {
        if (ids[k] < 0) continue;
        scores[k] = score_of(routing->score, logits[ids[k]] / temperature, log_sum);
        sum += scores[k].value;
        weighed += scores[k].value * dweights[k];
    }
    /* The gradient of slot k's score is gain * (dweights[k] - mean). */
    double divisor = routing->renormalize ? sum + mk_renormalize_epsilon(routing) : 1;
    double mean = routing->renormalize ? weighed / divisor : 0;
    double gain = routing->scale / divisor / temperature;
    /* The part of the gradient that flows through a softmax's denominator. */
    double through_sum = weighed - mean * sum;
    double taken = routing->score == MOEKIT_SCORE_WINNERS_SOFTMAX ? through_sum : 0;
    for (int64_t k = 0; k < routing->top_k; k++)
        if (ids[k] >= 0)
            dlogits[ids[k]] += (float)(gain * scores[k].slope * (dweights[k] - mean - taken));
    for (int64_t e = 0; routing->score == MOEKIT_SCORE_SOFTMAX && e < routing->experts; e++)
        dlogits[e] -= (float)(gain * through_sum * exp(logits[e] / temperature - log_sum));
}

moekit_status mk_check_routing_backward(const moekit_routing *routing, moekit_error *error) {
    if (routing->score != MOEKIT_SCORE_SPARSEMIXER && routing->logit_cap == 0) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "routing with %s has no backward pass",
                   routing->logit_cap == 0 ? "sparsemixer" : "a logit_cap");
}

moekit_status moekit_route_backward(const moekit_routing *routing, const float *logits,
                                    const int32_t *ids, const float *dweights, int64_t tokens,
                                    float *dlogits, moekit_error *error) {
    moekit_routing rule;
    MK_TRY(mk_routing_read(&rule, routing, error));
    MK_TRY(mk_check_routing_backward(&rule, error));
    MK_TRY(mk_check_ids(ids, tokens, rule.top_k, rule.experts, error));
    MK_REQUIRE_IF(tokens, logits, error);
    MK_REQUIRE_IF(tokens, dweights, error);
    MK_REQUIRE_IF(tokens, dlogits, error);
    for (int64_t t = 0; t < tokens; t++)
        mk_route_token_backward(&rule, logits + t * rule.experts, ids + t * rule.top_k,
                                dweights + t * rule.top_k, dlogits + t * rule.experts);
    return MOEKIT_OK;
}
