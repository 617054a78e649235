#include "layer/routing_spec.h"

#include "base/numbers.h"
#include "base/sized.h"

static moekit_status complete_groups(moekit_routing *routing, moekit_error *error) {
    int64_t experts = mk_candidates(routing);
    MK_TRY(mk_check_range("the number of groups", routing->groups, 0, experts, error));
    if (routing->groups <= 1) {
        routing->groups = routing->groups_used = 0;
        return MOEKIT_OK;
    }
    if (experts % routing->groups)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%" PRId64 " experts do not split into %" PRId64 " equal groups", experts,
                       routing->groups);
    int64_t fewest = mk_ceil_div(mk_winners(routing), experts / routing->groups);
    return mk_check_range("the number of groups used", routing->groups_used, fewest,
                          routing->groups, error);
}

static moekit_status check_rare_rules(const moekit_routing *routing, moekit_error *error) {
    MK_TRY(mk_check_range("fixed_experts", routing->fixed_experts, 0, routing->top_k - 1, error));
    MK_TRY(mk_check_not_negative("logit_cap", routing->logit_cap, error));
    MK_TRY(mk_check_not_negative("jitter", routing->jitter, error));
    MK_TRY(mk_check_not_negative("renormalize_epsilon", routing->renormalize_epsilon, error));
    if (routing->jitter != 0 && routing->score != MOEKIT_SCORE_SPARSEMIXER)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "only MOEKIT_SCORE_SPARSEMIXER takes jitter");
    if (routing->fixed_experts && routing->token_experts)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "fixed_experts cannot be combined with token_experts: list them in it");
    return MOEKIT_OK;
}

moekit_status mk_routing_complete(moekit_routing *routing, moekit_error *error) {
    routing->size = sizeof *routing;
    if (routing->experts > MOEKIT_MAX_EXPERTS || routing->top_k > MOEKIT_MAX_TOP_K)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%" PRId64 " experts, %" PRId64
                       " per token, are past the limits of %d and %d",
                       routing->experts, routing->top_k, MOEKIT_MAX_EXPERTS, MOEKIT_MAX_TOP_K);
    MK_TRY(mk_check_range("the number of experts", routing->experts, 1, MOEKIT_MAX_EXPERTS, error));
    MK_TRY(mk_check_range("the number of experts per token", routing->top_k, 1, routing->experts,
                          error));
    MK_TRY(mk_check_range("score", routing->score, 0, MOEKIT_SCORE_SPARSEMIXER, error));
    MK_TRY(mk_check_range("group_score", routing->group_score, 0, MOEKIT_GROUP_BEST, error));
    if (routing->token_experts)
        MK_TRY(mk_check_range("the vocabulary", routing->vocabulary, 1, INT32_MAX, error));
    if (routing->temperature == 0) routing->temperature = 1;
    if (routing->scale == 0) routing->scale = 1;
    if (!isfinite(routing->temperature) || routing->temperature < 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the router's temperature is %g, not above 0",
                       routing->temperature);
    if (!isfinite(routing->scale))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the routed scale is not finite");
    MK_TRY(check_rare_rules(routing, error));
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
        const int32_t *experts = routing->token_experts + token_ids[t] * routing->top_k;
        for (int64_t k = 0; k < routing->top_k; k++)
            MK_TRY(mk_check_range("an expert in the table by token id", experts[k], -1,
                                  routing->experts - 1, error));
    }
    return MOEKIT_OK;
}
