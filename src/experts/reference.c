#include "experts/reference.h"

#include "kernels/reference.h"
#include "matmul/reference.h"
#include "options/workspace.h"
#include <stdlib.h>

/* Decoding a matrix is slow, so this many tokens share one decoding. No result depends on it. */
enum { BATCH = 64 };

struct input {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    const struct mk_experts_io *io;
    const struct mk_expert_kind *kind;
    const float *x;
};

/* Some of the tokens that chose one expert. */
struct batch {
    int64_t count;
    int64_t tokens[BATCH];
    float weights[BATCH];
    float *x, *y;     /* [BATCH, width] */
    float *gate, *up; /* [BATCH, intermediate size] */
};

/* y = down * activation(gate * x, up * x) */
static moekit_status run_expert(const struct input *in, int64_t expert, const struct batch *b,
                                moekit_error *error) {
    const moekit_layer *layer = in->layer;
    const struct mk_expert_kind *kind = in->kind;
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
static moekit_status add_batch(const struct input *in, int64_t expert, struct batch *b,
                               double *sums, moekit_error *error) {
    const struct mk_expert_kind *kind = in->kind;
    int64_t width = kind->width;
    if (!b->count) return MOEKIT_OK;
    for (int64_t t = 0; t < b->count; t++) {
        float weight = kind->weight_on_input ? b->weights[t] : 1;
        for (int64_t i = 0; i < width; i++)
            b->x[t * width + i] = weight * in->x[b->tokens[t] * width + i];
    }
    MK_TRY(run_expert(in, expert, b, error));
    for (int64_t t = 0; t < b->count; t++) {
        float *y = b->y + t * width;
        double weight = kind->weight_on_input ? 1 : b->weights[t];
        if (kind->output_norm) mk_norm_apply(kind->output_norm, expert, y, y);
        for (int64_t i = 0; i < width; i++) sums[b->tokens[t] * width + i] += weight * y[i];
    }
    b->count = 0;
    return MOEKIT_OK;
}

static moekit_status add_routed(const struct input *in, struct batch *b, double *sums,
                                moekit_error *error) {
    const struct mk_experts_io *io = in->io;
    for (int64_t expert = 0; expert < in->layer->info.experts; expert++) {
        for (int64_t request = 0; request < io->tokens * io->top_k; request++) {
            if (io->ids[request] != expert) continue;
            b->tokens[b->count] = request / io->top_k;
            b->weights[b->count++] = io->weights[request];
            if (b->count == BATCH) MK_TRY(add_batch(in, expert, b, sums, error));
        }
        MK_TRY(add_batch(in, expert, b, sums, error));
    }
    return MOEKIT_OK;
}

static moekit_status add_shared(const struct input *in, struct batch *b, double *sums,
                                moekit_error *error) {
    const moekit_layer_info *info = &in->layer->info;
    for (int64_t first = 0; in->io->shared && first < in->io->tokens; first += BATCH) {
        b->count = mk_min(BATCH, in->io->tokens - first);
        for (int64_t t = 0; t < b->count; t++) b->tokens[t] = first + t;
        MK_TRY(moekit_shared_weights(in->layer, in->workspace, in->x + first * info->hidden,
                                     b->count, b->weights, error));
        MK_TRY(add_batch(in, info->experts, b, sums, error));
    }
    return MOEKIT_OK;
}

moekit_status mk_reference_add(const moekit_layer *layer, moekit_workspace *workspace,
                               const struct mk_experts_io *io, int kind, double *sums,
                               moekit_error *error) {
    struct input in = {layer, workspace, io, &layer->kinds[kind], io->x[kind]};
    int64_t outer = BATCH * in.kind->width;
    int64_t inner = BATCH * in.kind->intermediate_size;
    float *floats = malloc(2 * (outer + inner) * sizeof *floats);
    if (!floats) return mk_fail_memory(error, "the reference's activations");
    struct batch batch = {.x = floats,
                          .y = floats + outer,
                          .gate = floats + 2 * outer,
                          .up = floats + 2 * outer + inner};
    moekit_status status = (kind == MK_ROUTED ? add_routed : add_shared)(&in, &batch, sums, error);
    free(floats);
    return status;
}

/* Computes one y from the experts of kinds `first` to `last`. */
static moekit_status compute_sum(const moekit_layer *layer, moekit_workspace *workspace,
                                 const struct mk_experts_io *io, int first, int last,
                                 moekit_error *error) {
    int64_t width = layer->kinds[first].width;
    const float *x = io->x[first];
    float *y = io->y[first];
    if (!y) return MOEKIT_OK;
    double *sums = calloc(io->tokens * width, sizeof *sums);
    if (!sums) return mk_fail_memory(error, "the reference's sums");
    moekit_status status = MOEKIT_OK;
    for (int kind = first; status == MOEKIT_OK && kind <= last; kind++)
        status = mk_reference_add(layer, workspace, io, kind, sums, error);
    for (int64_t row = 0; status == MOEKIT_OK && row < io->tokens * width; row += width) {
        /* A token whose input is not finite comes out as NaN, even where a clamp hid that. */
        bool finite = true;
        for (int64_t i = row; i < row + width; i++) finite = finite && isfinite(x[i]);
        for (int64_t i = row; i < row + width; i++)
            y[i] = finite && !isnan(sums[i]) ? (float)sums[i] : NAN;
    }
    free(sums);
    return status;
}

moekit_status mk_reference_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                   const struct mk_experts_io *io, moekit_error *error) {
    if (!layer->wrapped) return compute_sum(layer, workspace, io, MK_ROUTED, MK_SHARED, error);
    MK_TRY(compute_sum(layer, workspace, io, MK_ROUTED, MK_ROUTED, error));
    return compute_sum(layer, workspace, io, MK_SHARED, MK_SHARED, error);
}
