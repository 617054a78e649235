#include "experts/reference.h"

#include "kernels/reference.h"
#include "matmul/reference.h"
#include "options/workspace.h"
#include <stdlib.h>

/* Decoding a matrix is slow, so this many tokens share one decoding. No result depends on it. */
enum { BATCH = 64 };

/* Some of the tokens that chose one expert. */
struct batch {
    int64_t count;
    int64_t tokens[BATCH];
    float weights[BATCH];
    float *x, *y;     /* [BATCH, hidden] */
    float *gate, *up; /* [BATCH, intermediate size] */
};

/* y = down * activation(gate * x, up * x) */
static moekit_status run_expert(const struct mk_reference_input *in, int64_t expert,
                                const struct batch *b, moekit_error *error) {
    const moekit_layer *layer = in->layer;
    const struct mk_expert_kind *kind =
        &layer->kinds[expert < layer->info.experts ? MK_ROUTED : MK_SHARED];
    const struct mk_weights *gate = mk_expert_weights(layer, expert, MOEKIT_GATE);
    const struct mk_weights *up = mk_expert_weights(layer, expert, MOEKIT_UP);
    const struct mk_weights *down = mk_expert_weights(layer, expert, MOEKIT_DOWN);
    int threads = mk_workspace_threads(in->workspace, layer->settings.threads);
    float *h = b->up;
    if (mk_source_exists(&gate->source))
        MK_TRY(mk_matmul_reference(gate, threads, b->x, b->count, b->gate, error));
    MK_TRY(mk_matmul_reference(up, threads, b->x, b->count, b->up, error));
    mk_activate_reference(&kind->gating, b->gate, b->up, b->count * kind->intermediate_size, h);
    return mk_matmul_reference(down, threads, h, b->count, b->y, error);
}

/* sums[token] += weight * expert(x[token]) for each token of the batch, which is then emptied. */
static moekit_status add_batch(const struct mk_reference_input *in, int64_t expert, struct batch *b,
                               double *sums, moekit_error *error) {
    int64_t hidden = in->layer->info.hidden;
    if (!b->count) return MOEKIT_OK;
    for (int64_t t = 0; t < b->count; t++)
        memcpy(b->x + t * hidden, in->x + b->tokens[t] * hidden, hidden * sizeof(float));
    MK_TRY(run_expert(in, expert, b, error));
    for (int64_t t = 0; t < b->count; t++)
        for (int64_t i = 0; i < hidden; i++)
            sums[b->tokens[t] * hidden + i] += (double)b->weights[t] * b->y[t * hidden + i];
    b->count = 0;
    return MOEKIT_OK;
}

static moekit_status add_routed(const struct mk_reference_input *in, int64_t expert,
                                struct batch *b, double *sums, moekit_error *error) {
    for (int64_t request = 0; request < in->tokens * in->top_k; request++) {
        if (in->ids[request] != expert) continue;
        b->tokens[b->count] = request / in->top_k;
        b->weights[b->count++] = in->weights[request];
        if (b->count == BATCH) MK_TRY(add_batch(in, expert, b, sums, error));
    }
    return add_batch(in, expert, b, sums, error);
}

static moekit_status add_all(const struct mk_reference_input *in, struct batch *b, double *sums,
                             moekit_error *error) {
    const moekit_layer_info *info = &in->layer->info;
    for (int64_t expert = 0; expert < info->experts; expert++)
        MK_TRY(add_routed(in, expert, b, sums, error));
    for (int64_t first = 0; in->shared && first < in->tokens; first += BATCH) {
        b->count = mk_min(BATCH, in->tokens - first);
        for (int64_t t = 0; t < b->count; t++) b->tokens[t] = first + t;
        MK_TRY(moekit_shared_weights(in->layer, in->workspace, in->x + first * info->hidden,
                                     b->count, b->weights, error));
        MK_TRY(add_batch(in, info->experts, b, sums, error));
    }
    return MOEKIT_OK;
}

moekit_status mk_reference_add(const struct mk_reference_input *input, double *sums,
                               moekit_error *error) {
    const moekit_layer_info *info = &input->layer->info;
    int64_t outer = BATCH * info->hidden;
    int64_t inner = BATCH * mk_max(info->intermediate_size, info->shared_intermediate_size);
    float *floats = malloc(2 * (outer + inner) * sizeof *floats);
    if (!floats) return mk_fail_memory(error, "the reference's activations");
    struct batch batch = {.x = floats,
                          .y = floats + outer,
                          .gate = floats + 2 * outer,
                          .up = floats + 2 * outer + inner};
    moekit_status status = add_all(input, &batch, sums, error);
    free(floats);
    return status;
}

moekit_status mk_reference_experts(const struct mk_reference_input *input, float *y,
                                   moekit_error *error) {
    int64_t hidden = input->layer->info.hidden;
    double *sums = calloc(input->tokens * hidden, sizeof *sums);
    if (!sums) return mk_fail_memory(error, "the reference's sums");
    moekit_status status = mk_reference_add(input, sums, error);
    for (int64_t row = 0; status == MOEKIT_OK && row < input->tokens * hidden; row += hidden) {
        /* A token whose input is not finite comes out as NaN, even where a clamp hid that. */
        bool finite = true;
        for (int64_t i = row; i < row + hidden; i++) finite = finite && isfinite(input->x[i]);
        for (int64_t i = row; i < row + hidden; i++)
            y[i] = finite && !isnan(sums[i]) ? (float)sums[i] : NAN;
    }
    free(sums);
    return status;
}
