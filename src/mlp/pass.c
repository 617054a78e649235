#include "mlp/pass.h"

#include "base/threads.h"

void mk_mlp_routes_carve(struct mk_mlp_routes *routes, const moekit_mlp_spec *spec, int64_t tokens,
                         struct mk_arena *arena) {
    int64_t requests = tokens * spec->slots;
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
    enum { FLOATS_A_REQUEST = 6 };
    return (spec->experts + spec->slots * (spec->output + FLOATS_A_REQUEST)) *
           (int64_t)sizeof(float);
}

int64_t mk_mlp_activations_bytes(const moekit_mlp_spec *spec) {
    return (spec->input + mk_mlp_last(spec) * (2 * spec->hidden + 1)) * (int64_t)sizeof(float);
}

int64_t mk_mlp_span_capacity(const moekit_mlp_spec *spec, int64_t positions) {
    int64_t gradients = (spec->input + 3 * spec->hidden + spec->output) * (int64_t)sizeof(float);
    return mk_chunk_tokens(positions, mk_mlp_activations_bytes(spec) + gradients);
}

int mk_mlp_threads(const moekit_mlp *mlp, const moekit_workspace *workspace, int64_t floats) {
    enum { FEW_FLOATS = 4096 };
    return floats < FEW_FLOATS ? 1 : mk_workspace_threads(workspace, mlp->engine.threads);
}

struct mk_mlp_share mk_mlp_share(const struct mk_mlp_span *span, int64_t expert) {
    const int64_t *offsets = span->routes->offsets;
    int64_t first = mk_max(offsets[expert], span->begin);
    int64_t count = mk_max(0, mk_min(offsets[expert + 1], span->end) - first);
    struct mk_mlp_map map = mk_mlp_map(&span->mlp->spec, expert, span->depth);
    return (struct mk_mlp_share){first, map, {count, map.rows, map.columns}};
}

struct mk_layer_norm mk_mlp_norm_at(const struct mk_mlp_span *span, int64_t position) {
    const moekit_mlp *mlp = span->mlp;
    int64_t expert = span->routes->ids[span->routes->requests[position]];
    struct mk_mlp_map map = mk_mlp_map(&mlp->spec, expert, span->depth);
    return (struct mk_layer_norm){mlp->values + map.gain, mlp->values + map.shift, map.rows,
                                  mlp->spec.epsilon};
}

float *mk_mlp_map_input(const struct mk_mlp_span *span, int64_t position) {
    const moekit_mlp_spec *spec = &span->mlp->spec;
    const struct mk_mlp_activations *activations = &span->activations;
    int64_t row = mk_mlp_row(span, position);
    if (span->depth == 0) return activations->inputs + row * spec->input;
    return activations->active + (row - activations->capacity) * spec->hidden;
}

static void gather(const void *context, struct mk_range range) {
    const struct mk_mlp_span *span = context;
    const moekit_mlp_spec *spec = &span->mlp->spec;
    for (int64_t at = span->begin + range.begin; at < span->begin + range.end; at++) {
        int64_t token = span->routes->requests[at] / spec->slots;
        memcpy(mk_mlp_map_input(span, at), span->x + token * spec->input,
               spec->input * sizeof(float));
    }
}

static void activate(const void *context, struct mk_range range) {
    const struct mk_mlp_span *span = context;
    const struct mk_mlp_activations *activations = &span->activations;
    for (int64_t at = span->begin + range.begin; at < span->begin + range.end; at++) {
        struct mk_layer_norm norm = mk_mlp_norm_at(span, at);
        int64_t row = mk_mlp_row(span, at);
        activations->scales[row] = span->mlp->engine.kernels.norm.forward(
            &norm, activations->normed + row * norm.width, activations->active + row * norm.width);
    }
}

/* `results` starts at the span's first position. */
static moekit_status multiply(const struct mk_mlp_span *span, float *results, moekit_error *error) {
    const moekit_mlp *mlp = span->mlp;
    int64_t count = 0;
    for (int64_t expert = 0; expert < mlp->spec.experts; expert++) {
        struct mk_mlp_share share = mk_mlp_share(span, expert);
        if (!share.shape.tokens) continue;
        span->gemms[count++] = mk_gemm_forward(
            share.shape, mk_mlp_map_input(span, share.first), mlp->values + share.map.weight,
            mlp->values + share.map.bias, results + (share.first - span->begin) * share.map.rows);
    }
    return mk_gemms(&mlp->engine, span->workspace, span->gemms, count, error);
}

moekit_status mk_mlp_run_experts(struct mk_mlp_span *span, float *outputs, moekit_error *error) {
    const moekit_mlp_spec *spec = &span->mlp->spec;
    int64_t count = span->end - span->begin;
    int threads = mk_mlp_threads(span->mlp, span->workspace, count * spec->hidden);
    span->depth = 0;
    mk_parallel(threads, count, gather, span);
    for (; span->depth < mk_mlp_last(spec); span->depth++) {
        float *normed = span->activations.normed + mk_mlp_row(span, span->begin) * spec->hidden;
        MK_TRY(multiply(span, normed, error));
        mk_parallel(threads, count, activate, span);
    }
    return outputs ? multiply(span, outputs + span->begin * spec->output, error) : MOEKIT_OK;
}
