/* Mistakes in which matrices and limits the experts have: each is a layer with an edited
 * description. */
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

static moekit_status edit_layer(const struct mistake *mistake, const struct sample *s,
                                struct trial *trial, moekit_error *error) {
    moekit_layer *layer = NULL;
    MK_TRY(edited_layer(s, mistake->edit_layer, &layer, error));
    trial->made = layer != NULL;
    if (!layer) return MOEKIT_OK;
    moekit_status status = moekit_experts(layer, s->workspace, MOEKIT_ALL_EXPERTS, s->x, s->count,
                                          s->ids, s->weights, s->top_k, s->y, error);
    moekit_layer_free(layer);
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
    {0},
};
