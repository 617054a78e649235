#include "gpu/routing.h"

#include "gpu/backend.h"
#include "options/workspace.h"
#include "routing/resident_rule.h"

_Static_assert((int)MK_GPU_SOFTMAX == MOEKIT_SCORE_SOFTMAX &&
                   (int)MK_GPU_SIGMOID == MOEKIT_SCORE_SIGMOID &&
                   (int)MK_GPU_SQRT_SOFTPLUS == MOEKIT_SCORE_SQRT_SOFTPLUS &&
                   (int)MK_GPU_WINNERS_SOFTMAX == MOEKIT_SCORE_WINNERS_SOFTMAX &&
                   (int)MK_GPU_SPARSEMIXER == MOEKIT_SCORE_SPARSEMIXER &&
                   MK_GPU_MAX_TOP_K == MOEKIT_MAX_TOP_K,
               "kernels read a routing rule as it is");

static int32_t room_for(int64_t keys) { return (int32_t)mk_round_up(keys, MK_GPU_KEY_RUN); }

void mk_cut_routing(const struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter) {
    struct mk_device_routing *routing = pass->routing;
    const moekit_routing *rule = &pass->layer->routing;
    routing->logits = mk_cut(cutter, tokens * rule->experts * 4);
    routing->keys = mk_cut(cutter, tokens * (room_for(rule->experts) + room_for(rule->groups)) * 4);
    routing->resident = mk_cut(cutter, routing->rule.resident ? rule->experts : 0);
    routing->changes =
        mk_cut(cutter, routing->routing_stats ? tokens * (int64_t)sizeof(struct mk_gpu_change) : 0);
}

struct changes {
    int64_t tokens;
    struct mk_gpu_change *list;
};

static void carve(void *object, struct mk_arena *arena) {
    struct changes *changes = object;
    changes->list = MK_TAKE(arena, struct mk_gpu_change, changes->tokens);
}

static moekit_status add_changes(const struct mk_device_pass *pass,
                                 const struct mk_device_routing *routing, moekit_error *error) {
    struct changes changes = {.tokens = pass->requests.tokens};
    MK_TRY(mk_pages_carve(&pass->workspace->scratch[MK_SCRATCH_ROUTING], carve, &changes, error));
    MK_TRY(moekit_device_download(pass->on.device, pass->on.stream, changes.list, routing->changes,
                                  changes.tokens * (int64_t)sizeof *changes.list, error));
    for (int64_t t = 0; t < changes.tokens; t++) {
        struct mk_gpu_change c = changes.list[t];
        mk_add_token_stats(routing->routing_stats,
                           (struct mk_token_stats){c.picks, c.replaced, c.skipped, c.lost_weight});
    }
    return MOEKIT_OK;
}

struct listing {
    int64_t experts;
    bool *resident;
};

static void carve_listing(void *object, struct mk_arena *arena) {
    struct listing *listing = object;
    listing->resident = MK_TAKE(arena, bool, listing->experts);
}

moekit_status mk_list_cached_experts(const struct mk_device_pass *pass, moekit_error *error) {
    const moekit_layer *layer = pass->layer;
    moekit_resident_rule *rule = &pass->routing->rule;
    if (!layer->offloaded->member || rule->resident || !mk_rule_acts(&layer->routing, rule))
        return MOEKIT_OK;
    struct listing listing = {.experts = layer->info.experts};
    MK_TRY(mk_pages_carve(&pass->workspace->scratch[MK_SCRATCH_RESIDENT], carve_listing, &listing,
                          error));
    rule->resident = listing.resident;
    return moekit_layer_resident(layer, listing.resident, error);
}

struct mk_gpu_route mk_route_rule(const struct mk_device_pass *pass) {
    const moekit_routing *plain = &pass->layer->routing;
    const moekit_resident_rule *rule = &pass->routing->rule;
    int64_t tokens = pass->requests.tokens;
    int64_t revised =
        mk_rule_acts(plain, rule) ? tokens + pass->routing->later_tokens - rule->exact_tail : 0;
    return (struct mk_gpu_route){
        .experts = (int32_t)plain->experts,
        .top_k = (int32_t)plain->top_k,
        .score = plain->score,
        .renormalize = plain->renormalize,
        .vocabulary = (int32_t)plain->vocabulary,
        .groups = (int32_t)plain->groups,
        .groups_used = (int32_t)plain->groups_used,
        .best_two = plain->group_score == MOEKIT_GROUP_BEST_TWO,
        .expert_room = room_for(plain->experts),
        .group_room = room_for(plain->groups),
        .fixed_experts = (int32_t)plain->fixed_experts,
        .bias_on_logits = plain->bias_on_logits,
        .temperature = plain->temperature,
        .scale = plain->scale,
        .logit_cap = plain->logit_cap,
        .jitter = plain->jitter,
        .renormalize_epsilon = mk_renormalize_epsilon(plain),
        .revised_tokens = (int32_t)mk_max(0, mk_min(tokens, revised)),
        .protect = (int32_t)mk_min(rule->protect, plain->top_k),
        .bonus = fminf(rule->bonus, MK_LARGEST_BONUS),
        .skip_below = rule->skip_below,
        .least_sum = MK_LEAST_SUM,
    };
}

moekit_status mk_route_chunk(const struct mk_device_pass *pass, moekit_error *error) {
    const struct mk_device_routing *routing = pass->routing;
    const moekit_device_array *tables = pass->layer->offloaded->weights.tables;
    const bool *resident = routing->rule.resident;
    if (resident)
        MK_TRY(moekit_device_upload(pass->on.device, pass->on.stream, routing->resident, resident,
                                    pass->requests.experts, error));
    struct mk_gpu_route a = mk_route_rule(pass);
    MK_TRY(MK_LAUNCH(pass->on, mk_kernel_route_tokens, pass->requests.tokens, a, error,
                     tables[MK_CORRECTION_BIAS], tables[MK_TOKEN_EXPERTS], routing->token_ids,
                     resident ? routing->resident : tables[MK_ON_DEVICE], routing->logits,
                     routing->keys, pass->ids, pass->routing_weights, routing->changes));
    return routing->routing_stats ? add_changes(pass, routing, error) : MOEKIT_OK;
}
