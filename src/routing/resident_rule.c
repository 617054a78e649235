#include "routing/resident_rule.h"

#include "base/numbers.h"
#include "base/sized.h"

moekit_status mk_resident_rule_read(moekit_resident_rule *rule, const moekit_resident_rule *given,
                                    moekit_error *error) {
    MK_TRY(mk_sized_read(rule, sizeof *rule, given, "the rule", error));
    if (!(rule->bonus >= 0))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the bonus is %g, not 0 or more", rule->bonus);
    if (!(rule->skip_below >= 0 && rule->skip_below <= 1))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "skip_below is %g, not a fraction from 0 to 1",
                       rule->skip_below);
    MK_TRY(mk_check_range("protect", rule->protect, 0, INT64_MAX, error));
    return mk_check_range("exact_tail", rule->exact_tail, 0, INT64_MAX, error);
}

/* Returns a resident expert's selection score. The bonus multiplies the score and not the
 * correction bias, so it also helps when the selection score is negative. If the scores are logits,
 * adding the bonus multiplies their softmax in the same way. */
static float favoured_score(const moekit_routing *routing, float bonus,
                            struct mk_token_scores token, int64_t expert) {
    if (routing->bias_on_logits) return token.selection_scores[expert] + bonus;
    bool logit = routing->score == MOEKIT_SCORE_WINNERS_SOFTMAX ||
                 routing->score == MOEKIT_SCORE_SPARSEMIXER;
    float score = logit ? token.scores[expert] + bonus : token.scores[expert] * expf(bonus);
    return routing->correction_bias ? score + routing->correction_bias[expert] : score;
}

static void prefer(const moekit_routing *routing, const moekit_resident_rule *rule,
                   struct mk_token_scores token, int32_t *ids, float *scratch) {
    float bonus = fminf(rule->bonus, MK_LARGEST_BONUS);
    for (int64_t k = 0; k < rule->protect; k++) token.eligible[ids[k]] = false;
    for (int64_t e = 0; e < mk_candidates(routing); e++)
        if (rule->resident[e]) token.selection_scores[e] = favoured_score(routing, bonus, token, e);
    mk_pick_eligible(routing, token, mk_winners(routing) - rule->protect, ids + rule->protect,
                     scratch);
}

static float sum_of(const float *values, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += values[i];
    return sum;
}

/* `scores` has one score per slot. Those of skipped slots become 0. Returns how many were
 * skipped. */
static int32_t skip(const moekit_routing *routing, const moekit_resident_rule *rule, int32_t *ids,
                    float *scores) {
    float threshold = rule->skip_below * sum_of(scores, routing->top_k);
    int32_t skipped = 0;
    for (int64_t k = rule->protect; k < mk_winners(routing); k++) {
        if (ids[k] < 0 || rule->resident[ids[k]] || !(scores[k] < threshold)) continue;
        ids[k] = -1;
        scores[k] = 0;
        skipped++;
    }
    return skipped;
}

static void compare(const int32_t *plain_ids, const float *plain_weights, const int32_t *ids,
                    int64_t top_k, struct mk_token_stats *stats) {
    float lost = 0;
    int32_t lost_count = 0;
    for (int64_t k = 0; k < top_k; k++) {
        bool kept = plain_ids[k] < 0;
        stats->picks += !kept;
        for (int64_t j = 0; !kept && j < top_k; j++) kept = ids[j] == plain_ids[k];
        lost += kept ? 0 : plain_weights[k];
        lost_count += !kept;
    }
    stats->replaced = lost_count - stats->skipped;
    float fraction = lost / sum_of(plain_weights, top_k);
    stats->lost_weight = isfinite(fraction) ? fraction : 0;
}

void mk_add_token_stats(moekit_routing_stats *routing_stats, struct mk_token_stats stats) {
    routing_stats->tokens++;
    routing_stats->changed_tokens += stats.replaced || stats.skipped;
    routing_stats->picks += stats.picks;
    routing_stats->replaced += stats.replaced;
    routing_stats->skipped += stats.skipped;
    routing_stats->lost_weight += stats.lost_weight;
}

struct mk_token_stats mk_apply_resident_rule(const moekit_routing *routing,
                                             const moekit_resident_rule *rule, float *scratch,
                                             int32_t *ids, float *weights) {
    int64_t top_k = routing->top_k;
    struct mk_token_scores token = mk_token_scores(routing, scratch);
    int32_t plain_ids[MOEKIT_MAX_TOP_K];
    float plain_weights[MOEKIT_MAX_TOP_K];
    memcpy(plain_ids, ids, top_k * sizeof *ids);
    memcpy(plain_weights, weights, top_k * sizeof *weights);
    struct mk_token_stats stats = {0};
    if (mk_rule_acts(routing, rule)) {
        if (rule->bonus > 0 && !routing->token_experts) prefer(routing, rule, token, ids, weights);
        mk_slot_scores(routing, token.scores, ids, weights);
        float whole = sum_of(weights, top_k);
        stats.skipped = skip(routing, rule, ids, weights);
        /* If the model does not renormalise, the remaining weights are scaled up to the total from
         * before skipping. */
        float rest = sum_of(weights, top_k);
        float divisor = routing->renormalize
                            ? fmaxf(rest + routing->renormalize_epsilon, MK_LEAST_SUM)
                        : rest > 0 ? rest / whole
                                   : 1;
        for (int64_t k = 0; k < top_k; k++)
            weights[k] = ids[k] < 0 ? 0 : weights[k] / divisor * routing->scale;
    }
    compare(plain_ids, plain_weights, ids, top_k, &stats);
    return stats;
}
