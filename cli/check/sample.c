#include "check/sample.h"

#include "base/numbers.h"
#include "bench/timing.h"
#include "difference.h"

static void carve(void *object, struct mk_arena *arena) {
    struct sample *s = object;
    const moekit_layer_info *info = &s->comparison->job.info;
    int64_t values = s->count * s->hidden;
    int64_t slots = s->count * s->top_k;
    int64_t fused = 2 * mk_max(info->intermediate_size, info->shared_intermediate_size);
    float **outputs[] = {&s->x, &s->theirs, &s->routed, &s->shared, &s->y};
    for (int i = 0; i < MK_COUNT(outputs); i++) *outputs[i] = MK_TAKE(arena, float, values);
    s->by_slot = MK_TAKE(arena, float, (values * s->top_k));
    s->ids = MK_TAKE(arena, int32_t, slots);
    s->other_ids = MK_TAKE(arena, int32_t, slots);
    s->weights = MK_TAKE(arena, float, slots);
    s->other_weights = MK_TAKE(arena, float, slots);
    s->scores = MK_TAKE(arena, float, info->experts);
    s->selection_scores = MK_TAKE(arena, float, info->experts);
    s->offsets = MK_TAKE(arena, int64_t, info->experts + 1);
    s->gate_up = MK_TAKE(arena, float, fused);
    s->activated = MK_TAKE(arena, float, fused);
    s->row = MK_TAKE(arena, float, s->hidden);
}

static moekit_status take_token(const struct sample *s, int64_t i, moekit_error *error) {
    const struct comparison *c = s->comparison;
    int64_t t = s->tokens[i];
    int64_t hidden = s->hidden;
    int64_t top_k = s->top_k;
    memcpy(s->x + i * hidden, (float *)c->job.x.data + t * hidden, hidden * sizeof(float));
    memcpy(s->theirs + i * hidden, (float *)c->theirs.data + t * hidden, hidden * sizeof(float));
    memcpy(s->ids + i * top_k, c->ids + t * top_k, top_k * sizeof(int32_t));
    memcpy(s->weights + i * top_k, c->weights + t * top_k, top_k * sizeof(float));
    for (int64_t slot = i * top_k; s->linear && slot < (i + 1) * top_k; slot++)
        MK_TRY(moekit_experts(s->layer, s->workspace, MOEKIT_ROUTED_EXPERTS, s->x + i * hidden, 1,
                              s->ids + slot, &(float){1}, 1, s->by_slot + slot * hidden, error));
    return MOEKIT_OK;
}

/* A latent projection may have a bias, which is added once for all experts. */
static bool is_linear(const moekit_layer_info *info) {
    return !info->latent_size && !info->has_sum_norm && !info->has_final_norm &&
           !info->weight_on_input;
}

moekit_status sample_take(struct sample *s, const struct comparison *c, const moekit_layer *layer,
                          int64_t among, moekit_error *error) {
    const moekit_layer_info *info = &c->job.info;
    *s =
        (struct sample){.comparison = c,
                        .layer = layer,
                        .options = cpu_options(c),
                        .workspace = c->job.workspace,
                        .count = mk_min(among, SAMPLED_TOKENS),
                        .hidden = info->hidden,
                        .top_k = info->top_k,
                        .linear = is_linear(info),
                        .has_shared_part = info->shared_intermediate_size && !info->has_final_norm};
    MK_TRY(mk_pages_carve(&s->pages, carve, s, error));
    for (int64_t i = 0; i < s->count; i++) {
        s->tokens[i] = c->worst_first[i * among / s->count];
        MK_TRY(take_token(s, i, error));
    }
    MK_TRY(moekit_experts(layer, s->workspace,
                          s->has_shared_part ? MOEKIT_ROUTED_EXPERTS : MOEKIT_ALL_EXPERTS, s->x,
                          s->count, s->ids, s->weights, s->top_k, s->routed, error));
    if (!s->has_shared_part) return MOEKIT_OK; /* the pages are zeroed */
    return moekit_experts(layer, s->workspace, MOEKIT_SHARED_EXPERT, s->x, s->count, NULL, NULL, 0,
                          s->shared, error);
}

void sample_reset(const struct sample *s) {
    for (int64_t j = 0; j < s->count * s->hidden; j++) s->y[j] = s->routed[j] + s->shared[j];
}

moekit_status sample_combine(const struct sample *s, int64_t i, const float *weights,
                             moekit_error *error) {
    float *y = s->y + i * s->hidden;
    if (!s->linear)
        return moekit_experts(s->layer, s->workspace, MOEKIT_ALL_EXPERTS, s->x + i * s->hidden, 1,
                              s->ids + i * s->top_k, weights, s->top_k, y, error);
    memcpy(y, s->shared + i * s->hidden, s->hidden * sizeof *y);
    for (int64_t k = 0; k < s->top_k; k++) {
        const float *output = s->by_slot + (i * s->top_k + k) * s->hidden;
        for (int64_t j = 0; j < s->hidden; j++) y[j] += weights[k] * output[j];
    }
    return MOEKIT_OK;
}

double sample_error(const struct sample *s) {
    double errors[SAMPLED_TOKENS];
    for (int64_t i = 0; i < s->count; i++)
        errors[i] = relative_error(s->theirs + i * s->hidden, s->y + i * s->hidden, s->hidden);
    return median(errors, s->count);
}
