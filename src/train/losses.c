/* The router's auxiliary losses. A token that the mask leaves out is not read, so padding may hold
 * anything. */
#include "experts/permute.h"
#include "options/workspace.h"
#include "routing/top_k.h"
#include "train/routing_backward.h"
#include <math.h>
#include <moekit/train.h>
#include <stdlib.h>

struct batch {
    const float *logits, *mask;
    int64_t tokens, experts;
    double total; /* the sum of the mask */
};

static moekit_status check_batch(struct batch *batch, moekit_error *error) {
    const float *logits = batch->logits;
    MK_TRY(mk_check_tokens(batch->tokens, error));
    MK_TRY(mk_check_range("the number of experts", batch->experts, 1, MOEKIT_MAX_EXPERTS, error));
    MK_REQUIRE_IF(batch->tokens, logits, error);
    batch->total = batch->mask ? 0 : (double)batch->tokens;
    for (int64_t t = 0; batch->mask && t < batch->tokens; t++) {
        if (!isfinite(batch->mask[t]) || batch->mask[t] < 0)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "the mask of token %" PRId64 " is %g, not a finite weight of 0 or more",
                           t, batch->mask[t]);
        batch->total += batch->mask[t];
    }
    return MOEKIT_OK;
}

/* Returns the token's weight in a mean over the batch. */
static double mean_weight(const struct batch *batch, int64_t token) {
    if (!batch->mask) return 1 / batch->total;
    return batch->mask[token] > 0 ? batch->mask[token] / batch->total : 0;
}

/* loads[e] = the mean number of a token's slots that hold expert e. */
static void count_loads(const struct batch *batch, const moekit_routing *by_logits,
                        const int32_t *ids, float *scratch, double *loads) {
    int64_t top_k = by_logits->top_k;
    for (int64_t t = 0; t < batch->tokens; t++) {
        double weight_in_mean = mean_weight(batch, t);
        if (weight_in_mean == 0) continue;
        int32_t best[MOEKIT_MAX_TOP_K];
        float weights[MOEKIT_MAX_TOP_K];
        if (!ids)
            mk_route_token(by_logits, batch->logits + t * batch->experts, 0, scratch, best,
                           weights);
        const int32_t *chosen = ids ? ids + t * top_k : best;
        for (int64_t k = 0; k < top_k; k++)
            if (chosen[k] >= 0) loads[chosen[k]] += weight_in_mean;
    }
}

static double weigh_loads(const struct batch *batch, const double *loads, double coefficient,
                          float *dlogits) {
    int64_t experts = batch->experts;
    double loss = 0;
    for (int64_t t = 0; t < batch->tokens; t++) {
        double weight_in_mean = mean_weight(batch, t) * (double)experts;
        if (weight_in_mean == 0) continue;
        const float *logits = batch->logits + t * experts;
        double log_sum = mk_log_sum_exp(logits, experts, 1);
        double expected = 0;
        for (int64_t e = 0; e < experts; e++) expected += exp(logits[e] - log_sum) * loads[e];
        loss += weight_in_mean * expected;
        for (int64_t e = 0; dlogits && e < experts; e++)
            dlogits[t * experts + e] += (float)(coefficient * weight_in_mean *
                                                exp(logits[e] - log_sum) * (loads[e] - expected));
    }
    return loss;
}

moekit_status moekit_balance_loss(const float *logits, const int32_t *ids, const float *mask,
                                  int64_t tokens, int64_t experts, int64_t top_k, float coefficient,
                                  float *loss, float *dlogits, moekit_error *error) {
    struct batch batch = {logits, mask, tokens, .experts = experts};
    MK_TRY(check_batch(&batch, error));
    moekit_routing by_logits = {
        .experts = experts, .top_k = top_k, .score = MOEKIT_SCORE_WINNERS_SOFTMAX};
    MK_TRY(ids ? mk_check_ids(ids, tokens, top_k, experts, error)
               : mk_routing_complete(&by_logits, error));
    double *loads = calloc(experts + mk_route_scratch(&by_logits), sizeof *loads);
    if (!loads) return mk_fail_memory(error, "the experts' loads");
    count_loads(&batch, &by_logits, ids, (float *)(loads + experts), loads);
    double value = weigh_loads(&batch, loads, coefficient, dlogits);
    if (loss) *loss = (float)value;
    free(loads);
    return MOEKIT_OK;
}

moekit_status moekit_z_loss(const float *logits, const float *mask, int64_t tokens, int64_t experts,
                            float coefficient, float *loss, float *dlogits, moekit_error *error) {
    struct batch batch = {logits, mask, tokens, .experts = experts};
    MK_TRY(check_batch(&batch, error));
    double value = 0;
    for (int64_t t = 0; t < tokens; t++) {
        double weight_in_mean = mean_weight(&batch, t);
        if (weight_in_mean == 0) continue;
        double log_sum = mk_log_sum_exp(logits + t * experts, experts, 1);
        value += weight_in_mean * log_sum * log_sum;
        for (int64_t i = t * experts; dlogits && i < (t + 1) * experts; i++)
            dlogits[i] +=
                (float)(coefficient * weight_in_mean * 2 * log_sum * exp(logits[i] - log_sum));
    }
    if (loss) *loss = (float)value;
    return MOEKIT_OK;
}
