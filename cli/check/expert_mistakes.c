/* Mistakes in which matrices, limits, activation and norms the experts have: each is a layer with
 * an edited description. */
#include "base/vectors.h"
#include "check/mistakes.h"

static struct mk_expert_sources *shared_expert(struct mk_description *d) {
    return &d->experts[d->routing.experts];
}

static bool has_shared(struct mk_description *d) {
    return mk_source_exists(&shared_expert(d)->projections[MOEKIT_UP]);
}

static bool drop_shared_router(struct mk_description *d) {
    bool gated = mk_source_exists(&d->shared_router);
    d->shared_router = (struct mk_source){0};
    return gated;
}

static bool drop_shared(struct mk_description *d) {
    bool shared = has_shared(d);
    drop_shared_router(d);
    d->norms[MK_SHARED_OUTPUT_NORM] = (struct mk_norm_source){0};
    *shared_expert(d) = (struct mk_expert_sources){0};
    return shared;
}

static bool swap(struct mk_expert_sources *experts, int64_t count) {
    if (!mk_source_exists(&experts->projections[MOEKIT_GATE])) return false;
    for (struct mk_expert_sources *expert = experts; expert < experts + count; expert++) {
        struct mk_source gate = expert->projections[MOEKIT_GATE];
        expert->projections[MOEKIT_GATE] = expert->projections[MOEKIT_UP];
        expert->projections[MOEKIT_UP] = gate;
    }
    return true;
}

static bool swap_all(struct mk_description *d) { return swap(d->experts, d->routing.experts + 1); }
static bool swap_routed(struct mk_description *d) {
    return has_shared(d) && swap(d->experts, d->routing.experts);
}
static bool swap_shared(struct mk_description *d) { return swap(shared_expert(d), 1); }

static bool unclamp(float *limit) {
    bool limited = *limit > 0;
    *limit = 0;
    return limited;
}

static bool unclamp_routed(struct mk_description *d) { return has_shared(d) && unclamp(&d->limit); }
static bool unclamp_shared(struct mk_description *d) {
    return has_shared(d) && unclamp(&d->shared_limit);
}

static bool unclamp_all(struct mk_description *d) {
    unclamp(&d->shared_limit);
    return unclamp(&d->limit);
}

static bool move_clamp(struct mk_description *d) {
    d->limit_after_activation = !d->limit_after_activation;
    return d->activation == MOEKIT_SWIGLU && (d->limit > 0 || d->shared_limit > 0);
}

static bool uncap(struct mk_description *d) {
    bool capped = d->gate_cap > 0 || d->up_cap > 0;
    d->gate_cap = d->up_cap = 0;
    return capped;
}

static bool replace_activation(struct mk_description *d, moekit_activation right,
                               moekit_activation wrong) {
    bool applies = d->gated && d->activation == right;
    d->activation = wrong;
    return applies;
}

/* The exact GELU is within 0.1% of the tanh form, so it gets the same name. */
static bool gelu_for_silu(struct mk_description *d) {
    return replace_activation(d, MOEKIT_SWIGLU, MOEKIT_GELU_TANH);
}

static bool silu_for_gelu(struct mk_description *d) {
    return replace_activation(d, MOEKIT_GELU_TANH, MOEKIT_SWIGLU);
}

static bool weigh_output(struct mk_description *d) {
    bool on_input = d->weight_on_input;
    d->weight_on_input = false;
    return on_input;
}

static bool drop_norm(struct mk_norm_source *norm) {
    bool present = norm->present;
    *norm = (struct mk_norm_source){0};
    return present;
}

static bool drop_input_norm(struct mk_description *d) {
    return drop_norm(&d->norms[MK_INPUT_NORM]);
}
static bool drop_sum_norm(struct mk_description *d) { return drop_norm(&d->norms[MK_SUM_NORM]); }
static bool drop_final_norm(struct mk_description *d) {
    return drop_norm(&d->norms[MK_FINAL_NORM]);
}

static bool drop_output_norms(struct mk_description *d) {
    drop_norm(&d->norms[MK_SHARED_OUTPUT_NORM]);
    return drop_norm(&d->norms[MK_OUTPUT_NORM]);
}

static moekit_status edit_layer(const struct mistake *mistake, const struct sample *s,
                                struct trial *trial, moekit_error *error) {
    moekit_layer *layer = NULL;
    MK_TRY(edited_layer(s, mistake->edit_layer, &layer, error));
    trial->made = layer != NULL;
    if (!layer) return MOEKIT_OK;
    moekit_status status = moekit_experts(layer, s->workspace, mistake->part, s->x, s->count,
                                          s->ids, s->weights, s->top_k, s->y, error);
    moekit_layer_free(layer);
    if (mistake->part != MOEKIT_ALL_EXPERTS)
        mk_add_scaled(s->y, 1, mistake->part == MOEKIT_ROUTED_EXPERTS ? s->shared : s->routed,
                      s->count * s->hidden);
    return status;
}

#define BY(edit) edit_layer, .edit_layer = edit

const struct mistake expert_mistakes[] = {
    {"shared-expert-missing", "the shared expert is missing", BY(drop_shared)},
    {"shared-gate-missing", "the shared expert's gate (a sigmoid) is missing",
     BY(drop_shared_router)},
    {"gate-up-swapped", "gate and up are swapped", BY(swap_all)},
    {"gate-up-swapped", "gate and up are swapped in the routed experts", BY(swap_routed)},
    {"gate-up-swapped", "gate and up are swapped in the shared expert", BY(swap_shared)},
    {"clamp-missing", "the clamp on gate and up is missing", BY(unclamp_all)},
    {"clamp-missing", "the clamp is missing in the routed experts", BY(unclamp_routed)},
    {"clamp-missing", "the clamp is missing in the shared expert", BY(unclamp_shared)},
    {"clamp-misplaced", "the clamp on the gate is on the wrong side of the SiLU", BY(move_clamp)},
    IN_EACH_PART("soft-cap-missing", "the soft caps on gate and up are missing", BY(uncap)),
    IN_EACH_PART("gelu-for-silu", "the activation is GELU, and must be SiLU", BY(gelu_for_silu)),
    {"silu-for-gelu", "the activation is SiLU, and must be GELU", BY(silu_for_gelu)},
    {"weight-on-output",
     "the routing weights multiply the experts' outputs, and must multiply their input",
     BY(weigh_output)},
    {"norm-missing", "the norm of the experts' input is missing", BY(drop_input_norm)},
    {"norm-missing", "the norm of each expert's output is missing", BY(drop_output_norms)},
    {"norm-missing", "the norm of the routed experts' sum is missing", BY(drop_sum_norm)},
    {"norm-missing", "the norm of the layer's output is missing", BY(drop_final_norm)},
    {0},
};
