/* Mistakes between an expert's gate and up projections and its down projection. No layer can be
 * described with them, so the experts run stage by stage. */
#include "base/numbers.h"
#include "check/mistakes.h"

/* Both take `size` values of the gate and then as many of up, and give what the engine takes for
 * those. */

static void read_halves_as_interleaved(const float *gate_up, int64_t size, float *edited) {
    for (int64_t j = 0; j < 2 * size; j++) edited[j % 2 * size + j / 2] = gate_up[j];
}

static void read_interleaved_as_halves(const float *gate_up, int64_t size, float *edited) {
    for (int64_t j = 0; j < 2 * size; j++) edited[j] = gate_up[j % 2 * size + j / 2];
}

/* Adds one expert's mistaken output for token i, times `weight`, to the sample's `y`. */
static moekit_status add_expert(const struct mistake *mistake, const struct sample *s,
                                const moekit_layer *layer, int32_t expert, int64_t i, float weight,
                                moekit_error *error) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    int64_t size = info.intermediate_size;
    for (int64_t e = 0; e <= info.experts; e++) s->offsets[e] = e > expert;
    for (moekit_projection p = MOEKIT_GATE; p <= MOEKIT_UP; p++)
        MK_TRY(moekit_grouped_matmul(layer, s->workspace, p, s->x + i * s->hidden, s->offsets,
                                     s->gate_up + p * size, error));
    if (info.weight_on_input) {
        for (int64_t j = 0; j < 2 * size; j++) s->gate_up[j] *= weight;
        weight = 1;
    }
    mistake->edit_gate_up(s->gate_up, size, s->activated);
    MK_TRY(moekit_activate(layer, s->activated, s->activated + size, size, s->activated, error));
    MK_TRY(moekit_grouped_matmul(layer, s->workspace, MOEKIT_DOWN, s->activated, s->offsets, s->row,
                                 error));
    for (int64_t j = 0; j < s->hidden; j++) s->y[i * s->hidden + j] += weight * s->row[j];
    return MOEKIT_OK;
}

static moekit_status add_routed(const struct mistake *mistake, const struct sample *s,
                                moekit_error *error) {
    for (int64_t slot = 0; slot < s->count * s->top_k; slot++)
        if (s->ids[slot] >= 0)
            MK_TRY(add_expert(mistake, s, s->layer, s->ids[slot], slot / s->top_k, s->weights[slot],
                              error));
    return MOEKIT_OK;
}

/* The stages reach only routed experts, so this makes every one of them the shared expert. */
static bool route_to_shared(struct mk_description *d) {
    for (int64_t e = 0; e < d->routing.experts; e++) d->experts[e] = d->experts[d->routing.experts];
    d->limit = d->shared_limit;
    d->weight_on_input = false;
    return true;
}

static moekit_status add_shared(const struct mistake *mistake, const struct sample *s,
                                moekit_error *error) {
    float weights[SAMPLED_TOKENS];
    MK_TRY(moekit_shared_weights(s->layer, s->workspace, s->x, s->count, weights, error));
    moekit_layer *layer = NULL;
    moekit_status status = edited_layer(s, route_to_shared, &layer, error);
    for (int64_t i = 0; status == MOEKIT_OK && i < s->count; i++)
        status = add_expert(mistake, s, layer, 0, i, weights[i], error);
    moekit_layer_free(layer);
    return status;
}

/* The stages know nothing of what some layers do around their experts' matrices. */
static bool is_made_of_stages(const moekit_layer_info *info) {
    return !info->latent_size && !info->identity_experts && !info->has_input_norm &&
           !info->has_output_norm && !info->has_shared_output_norm && !info->has_sum_norm &&
           !info->has_final_norm;
}

static moekit_status run_by_stages(const struct mistake *mistake, const struct sample *s,
                                   struct trial *trial, moekit_error *error) {
    const moekit_layer_info *info = &s->comparison->job.info;
    trial->made = info->gated && is_made_of_stages(info);
    if (!trial->made) return MOEKIT_OK;
    bool in_routed = mistake->part != MOEKIT_SHARED_EXPERT;
    bool in_shared = mistake->part != MOEKIT_ROUTED_EXPERTS && s->has_shared_part;
    for (int64_t j = 0; j < s->count * s->hidden; j++)
        s->y[j] = (in_routed ? 0 : s->routed[j]) + (in_shared ? 0 : s->shared[j]);
    if (in_routed) MK_TRY(add_routed(mistake, s, error));
    return in_shared ? add_shared(mistake, s, error) : MOEKIT_OK;
}

#define BY(edit) run_by_stages, .edit_gate_up = edit

const struct mistake activation_mistakes[] = {
    IN_EACH_PART("gate-up-interleaved",
                 "gate and up lie in two halves, and are read as interleaved",
                 BY(read_halves_as_interleaved)),
    IN_EACH_PART("gate-up-interleaved", "gate and up are interleaved, and are read as two halves",
                 BY(read_interleaved_as_halves)),
    {0},
};
