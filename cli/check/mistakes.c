#include "check/mistakes.h"

#include "base/numbers.h"
#include "bench/timing.h"
#include "family/model.h"

enum { SAMPLED_TOKENS = 15 };

/* Below this, an error is f32 rounding. */
static const double negligible = 1e-4;

static struct mk_expert_sources *shared_expert(struct mk_description *d) {
    return &d->experts[d->routing.experts];
}

static bool has_shared(struct mk_description *d) {
    return mk_source_exists(&shared_expert(d)->projections[MOEKIT_UP]);
}

/* Each edit returns whether it changes anything. */

static bool drop_scale(struct mk_description *d) {
    float scale = d->routing.scale;
    d->routing.scale = 1;
    return scale != 1;
}

static bool square_scale(struct mk_description *d) {
    d->routing.scale *= d->routing.scale;
    return d->routing.scale != 1 && isfinite(d->routing.scale);
}

static bool skip_renormalizing(struct mk_description *d) {
    bool winners = d->routing.score == MOEKIT_SCORE_WINNERS_SOFTMAX;
    bool renormalized = d->routing.renormalize || winners;
    if (winners) d->routing.score = MOEKIT_SCORE_SOFTMAX;
    d->routing.renormalize = false;
    return renormalized;
}

static bool add_renormalizing(struct mk_description *d) {
    bool renormalized = d->routing.renormalize;
    d->routing.renormalize = true;
    return !renormalized;
}

static bool has_bias(struct mk_description *d) { return mk_source_exists(&d->correction_bias); }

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

static const struct mistake {
    const char *key, *text;
    mk_edit *edit;
    bool weigh_by_rank;
} mistakes[] = {
    {"scale-dropped", "the routed scale is dropped", drop_scale, false},
    {"scale-twice", "the routed scale is applied twice", square_scale, false},
    {"renormalizing-missing",
     "renormalising is flipped: the weights must be renormalised, and are not", skip_renormalizing,
     false},
    {"renormalizing-added",
     "renormalising is flipped: the weights are renormalised, and must not be", add_renormalizing,
     false},
    {"bias-in-weights", "the correction bias has leaked into the weights: it only ranks", has_bias,
     true},
    {"shared-expert-missing", "the shared expert is missing", drop_shared, false},
    {"shared-gate-missing", "the shared expert's gate (a sigmoid) is missing", drop_shared_router,
     false},
    {"gate-up-swapped", "gate and up are swapped", swap_all, false},
    {"gate-up-swapped", "gate and up are swapped in the routed experts", swap_routed, false},
    {"gate-up-swapped", "gate and up are swapped in the shared expert", swap_shared, false},
    {"clamp-missing", "the clamp on gate and up is missing", unclamp_all, false},
    {"clamp-missing", "the clamp is missing in the routed experts", unclamp_routed, false},
    {"clamp-missing", "the clamp is missing in the shared expert", unclamp_shared, false},
};

/* Leaves `result` alone if the layer has no room for this mistake. */
static moekit_status try_mistake(struct comparison *c, const struct mistake *mistake,
                                 const int64_t *tokens, int64_t count, double *result,
                                 moekit_error *error) {
    moekit_layer *layer = NULL;
    MK_TRY(mk_model_layer_edited(c->job.model, c->arguments->layer, &c->options, mistake->edit,
                                 &layer, error));
    if (!layer) return MOEKIT_OK;
    double errors[SAMPLED_TOKENS];
    moekit_status status =
        measure_errors(c, layer, mistake->weigh_by_rank, tokens, count, errors, error);
    moekit_layer_free(layer);
    if (status == MOEKIT_OK) *result = median(errors, count);
    return status;
}

moekit_status diagnose(struct comparison *c, struct diagnosis *diagnosis, moekit_error *error) {
    *diagnosis = (struct diagnosis){0};
    /* Spread over the tokens that are off; or, if none is, those near the worst. */
    double worst = c->errors[c->worst_first[0]];
    if (worst < negligible) return MOEKIT_OK;
    double least = worst > c->tolerance ? c->tolerance : worst / 2;
    int64_t suspects = 0;
    while (suspects < c->job.tokens && c->errors[c->worst_first[suspects]] > least) suspects++;
    int64_t count = mk_min(suspects, SAMPLED_TOKENS);
    int64_t tokens[SAMPLED_TOKENS];
    double errors[SAMPLED_TOKENS];
    for (int64_t i = 0; i < count; i++) {
        tokens[i] = c->worst_first[i * suspects / count];
        errors[i] = c->errors[tokens[i]];
    }
    double before = median(errors, count);
    double bar = fmin(before / 3, c->tolerance);
    for (int i = 0; i < MK_COUNT(mistakes); i++) {
        double after = INFINITY;
        MK_TRY(try_mistake(c, &mistakes[i], tokens, count, &after, error));
        if (!(after < bar)) continue;
        *diagnosis = (struct diagnosis){mistakes[i].key, mistakes[i].text, before, after};
        bar = after / 2; /* a later, narrower mistake must do clearly better */
    }
    return MOEKIT_OK;
}
