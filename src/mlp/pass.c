#include "mlp/pass.h"

#include "threads/parallel.h"

void mk_mlp_routes_carve(struct mk_mlp_routes *routes, const moekit_mlp_spec *spec, int64_t tokens,
                         struct mk_arena *arena) {
    int64_t requests = tokens * spec->top_k;
    routes->tokens = tokens;
    routes->logits = MK_TAKE(arena, float, tokens * spec->experts);
    routes->ids = MK_TAKE(arena, int32_t, requests);
    routes->weights = MK_TAKE(arena, float, requests);
    routes->offsets = MK_TAKE(arena, int64_t, spec->experts + 1);
    routes->requests = MK_TAKE(arena, int64_t, requests);
    routes->positions = MK_TAKE(arena, int64_t, requests);
    routes->outputs = MK_TAKE(arena, float, requests * spec->output);
}

void mk_mlp_activations_carve(struct mk_mlp_activations *activations, const moekit_mlp_spec *spec,
                              int64_t capacity, struct mk_arena *arena) {
    int64_t rows = mk_mlp_last(spec) * capacity;
    *activations = (struct mk_mlp_activations){.capacity = capacity};
    activations->inputs = MK_TAKE(arena, float, capacity * spec->input);
    activations->normed = MK_TAKE(arena, float, rows * spec->hidden);
    activations->active = MK_TAKE(arena, float, rows * spec->hidden);
    activations->scales = MK_TAKE(arena, float, rows);
}

int64_t mk_mlp_routes_bytes(const moekit_mlp_spec *spec) {
    enum { FLOATS_PER_REQUEST = 6 };
    return (spec->experts + spec->top_k * (spec->output + FLOATS_PER_REQUEST)) *
           (int64_t)sizeof(float);
}

int64_t mk_mlp_activations_bytes(const moekit_mlp_spec *spec) {
    return (spec->input + mk_mlp_last(spec) * (2 * spec->hidden + 1)) * (int64_t)sizeof(float);
}

int64_t mk_mlp_segment_capacity(const moekit_mlp_spec *spec, int64_t positions) {
    int64_t gradients = (spec->input + 3 * spec->hidden + spec->output) * (int64_t)sizeof(float);
    return mk_chunk_tokens(positions, mk_mlp_activations_bytes(spec) + gradients);
}

int mk_mlp_threads(const moekit_mlp *mlp, const moekit_workspace *workspace, int64_t floats) {
    enum { FEW_FLOATS = 4096 };
    return floats < FEW_FLOATS ? 1 : mk_workspace_threads(workspace, mlp->settings.threads);
}

struct mk_mlp_batch mk_mlp_batch(const struct mk_mlp_segment *segment, int64_t expert) {
    struct mk_batch batch =
        mk_batch_within(segment->routes->offsets, expert, segment->begin, segment->end);
    struct mk_mlp_linear linear = mk_mlp_linear(&segment->mlp->spec, expert, segment->depth);
    return (struct mk_mlp_batch){batch.first, linear, {batch.count, linear.rows, linear.columns}};
}

struct mk_layer_norm mk_mlp_norm_at(const struct mk_mlp_segment *segment, int64_t position) {
    const moekit_mlp *mlp = segment->mlp;
    int64_t expert = segment->routes->ids[segment->routes->requests[position]];
    struct mk_mlp_linear linear = mk_mlp_linear(&mlp->spec, expert, segment->depth);
    return (struct mk_layer_norm){mlp->values + linear.gain, mlp->values + linear.shift,
                                  linear.rows, mlp->spec.epsilon};
}

float *mk_mlp_linear_input(const struct mk_mlp_segment *segment, int64_t position) {
    const moekit_mlp_spec *spec = &segment->mlp->spec;
    const struct mk_mlp_activations *activations = &segment->activations;
    int64_t row = mk_mlp_row(segment, position);
    if (segment->depth == 0) return activations->inputs + row * spec->input;
    return activations->active + (row - activations->capacity) * spec->hidden;
}

static void gather(const void *context, struct mk_range range) {
    const struct mk_mlp_segment *segment = context;
    const moekit_mlp_spec *spec = &segment->mlp->spec;
    for (int64_t at = segment->begin + range.begin; at < segment->begin + range.end; at++) {
        int64_t token = segment->routes->requests[at] / spec->top_k;
        memcpy(mk_mlp_linear_input(segment, at), segment->x + token * spec->input,
               spec->input * sizeof(float));
    }
}

static void activate(const void *context, struct mk_range range) {
    const struct mk_mlp_segment *segment = context;
    const struct mk_mlp_activations *activations = &segment->activations;
    for (int64_t at = segment->begin + range.begin; at < segment->begin + range.end; at++) {
        struct mk_layer_norm norm = mk_mlp_norm_at(segment, at);
        int64_t row = mk_mlp_row(segment, at);
        activations->scales[row] = segment->mlp->settings.kernels.norm.forward(
            &norm, activations->normed + row * norm.columns,
            activations->active + row * norm.columns);
    }
}

/* `results` starts at the segment's first position. */
static moekit_status multiply(const struct mk_mlp_segment *segment, float *results,
                              moekit_error *error) {
    const moekit_mlp *mlp = segment->mlp;
    int64_t count = 0;
    for (int64_t expert = 0; expert < mlp->spec.experts; expert++) {
        struct mk_mlp_batch batch = mk_mlp_batch(segment, expert);
        if (!batch.shape.tokens) continue;
        segment->gemms[count++] =
            mk_gemm_forward(batch.shape, mk_mlp_linear_input(segment, batch.first),
                            mlp->values + batch.linear.weight, mlp->values + batch.linear.bias,
                            results + (batch.first - segment->begin) * batch.linear.rows);
    }
    return mk_gemms(&mlp->settings, segment->workspace, segment->gemms, count, error);
}

moekit_status mk_mlp_run_experts(struct mk_mlp_segment *segment, float *outputs,
                                 moekit_error *error) {
    const moekit_mlp_spec *spec = &segment->mlp->spec;
    int64_t count = segment->end - segment->begin;
    int threads = mk_mlp_threads(segment->mlp, segment->workspace, count * spec->hidden);
    segment->depth = 0;
    mk_parallel(threads, count, gather, segment);
    for (; segment->depth < mk_mlp_last(spec); segment->depth++) {
        float *normed =
            segment->activations.normed + mk_mlp_row(segment, segment->begin) * spec->hidden;
        MK_TRY(multiply(segment, normed, error));
        mk_parallel(threads, count, activate, segment);
    }
    return outputs ? multiply(segment, outputs + segment->begin * spec->output, error) : MOEKIT_OK;
}
