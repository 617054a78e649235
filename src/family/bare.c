#include "family/bare.h"

#include <string.h>

/* Says whether the router reads the experts' own input, and chooses among those alone. */
static bool routes_bare_experts(const struct mk_description *description) {
    return !mk_source_exists(&description->latent_in) &&
           !description->norms[MK_ROUTER_NORM].present &&
           !description->norms[MK_INPUT_NORM].present && !description->weight_on_input &&
           !description->identity_experts && !description->routing.fixed_experts;
}

static void keep_only_routed_experts(struct mk_description *description) {
    const moekit_routing whole = description->routing;
    int64_t experts = whole.experts - whole.fixed_experts - description->identity_experts;
    struct mk_description bare = {
        .index = description->index,
        .shard = description->shard,
        .routing = moekit_default_routing(),
        .activation = description->activation,
        .gated = description->gated,
        .limit_after_activation = description->limit_after_activation,
        .limit = description->limit,
        .alpha = description->alpha,
        .gate_cap = description->gate_cap,
        .up_cap = description->up_cap,
        .experts = description->experts,
    };
    bare.routing.experts = experts;
    bare.routing.top_k = mk_min(whole.top_k - whole.fixed_experts, experts);
    bare.experts[experts] = (struct mk_expert_sources){0}; /* where the shared expert would be */
    *description = bare;
}

void mk_make_bare(struct mk_description *description) {
    /* A multiplier is a number of the model's formula that was folded into the matrix. */
    for (int64_t expert = 0; expert <= description->routing.experts; expert++)
        description->experts[expert].projections[MOEKIT_DOWN].rescaled = false;
    if (routes_bare_experts(description)) memset(description->norms, 0, sizeof description->norms);
    else keep_only_routed_experts(description);
}
