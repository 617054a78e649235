/* The forward pass: in chunks of tokens in the workspace, or all at once on a tape. */
#include "experts/permute.h"
#include "mlp/tape.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

struct forward {
    struct mk_mlp_segment segment;
    moekit_mlp_tape *tape; /* may be NULL */
    struct mk_mlp_routes routes;
    int64_t chunk, capacity; /* the most tokens in a chunk, and positions in a segment */
    float *y, *gates;        /* of the current chunk */
};

static bool keeps_activations(const struct forward *pass) {
    return pass->tape && !pass->tape->recompute;
}

static void carve(void *object, struct mk_arena *arena) {
    struct forward *pass = object;
    const moekit_mlp_spec *spec = &pass->segment.mlp->spec;
    pass->segment.gemms = MK_TAKE(arena, struct mk_gemm, spec->experts);
    if (pass->tape) pass->routes = pass->tape->routes;
    else mk_mlp_routes_carve(&pass->routes, spec, pass->chunk, arena);
    if (keeps_activations(pass)) pass->segment.activations = pass->tape->activations;
    else mk_mlp_activations_carve(&pass->segment.activations, spec, pass->capacity, arena);
}

static moekit_status route(const moekit_mlp *mlp, moekit_workspace *workspace, const float *x,
                           const struct mk_mlp_routes *routes, moekit_error *error) {
    struct mk_mlp_linear linear = mk_mlp_router(&mlp->spec);
    struct mk_gemm gemm =
        mk_gemm_forward((struct mk_linear_shape){routes->tokens, linear.rows, linear.columns}, x,
                        mlp->values + linear.weight, mlp->values + linear.bias, routes->logits);
    MK_TRY(mk_gemms(&mlp->settings, workspace, &gemm, 1, error));
    return moekit_route_logits(&mlp->routing, workspace, routes->logits, NULL, routes->tokens,
                               routes->ids, routes->weights, error);
}

static void combine(const void *context, struct mk_range range) {
    const struct forward *pass = context;
    const moekit_mlp_spec *spec = &pass->segment.mlp->spec;
    const struct mk_mlp_routes *routes = &pass->routes;
    struct mk_combination combination = {.rows = routes->outputs,
                                         .columns = spec->output,
                                         .positions = routes->positions,
                                         .weights = routes->weights,
                                         .top_k = spec->top_k};
    for (int64_t t = range.begin; t < range.end; t++) {
        mk_combine_token(&combination, t, pass->y + t * spec->output);
        if (!pass->gates) continue;
        float *gates = pass->gates + t * spec->experts;
        memset(gates, 0, spec->experts * sizeof *gates);
        for (int64_t request = t * spec->top_k; request < (t + 1) * spec->top_k; request++)
            gates[routes->ids[request]] = routes->weights[request];
    }
}

static moekit_status run_chunk(void *context, moekit_error *error) {
    struct forward *pass = context;
    struct mk_mlp_segment *segment = &pass->segment;
    const struct mk_mlp_routes *routes = segment->routes = &pass->routes;
    const moekit_mlp_spec *spec = &segment->mlp->spec;
    int64_t positions = routes->tokens * spec->top_k;
    MK_TRY(route(segment->mlp, segment->workspace, segment->x, routes, error));
    MK_TRY(moekit_sort(routes->ids, routes->tokens, spec->top_k, spec->experts, routes->offsets,
                       routes->requests, routes->positions, error));
    for (segment->begin = 0; segment->begin < positions; segment->begin = segment->end) {
        MK_TRY(mk_check_interrupt(error));
        segment->end =
            mk_segment_end(routes->offsets, spec->experts, segment->begin, pass->capacity);
        if (!keeps_activations(pass)) segment->activations.first = segment->begin;
        MK_TRY(mk_mlp_run_experts(segment, routes->outputs, error));
    }
    mk_parallel(mk_mlp_threads(segment->mlp, segment->workspace, positions * spec->output),
                routes->tokens, combine, pass);
    return MOEKIT_OK;
}

static moekit_status run(const moekit_mlp *mlp, moekit_workspace *workspace, moekit_mlp_tape *tape,
                         const float *x, int64_t tokens, float *y, float *gates,
                         moekit_error *error) {
    const moekit_mlp_spec *spec = &mlp->spec;
    struct forward pass = {.segment = {.mlp = mlp, .workspace = workspace}, .tape = tape};
    pass.chunk = tape ? tokens : mk_chunk_tokens(tokens, mk_mlp_routes_bytes(spec));
    pass.capacity = mk_mlp_segment_capacity(spec, pass.chunk * spec->top_k);
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve, &pass, error));
    int threads = mk_workspace_threads(workspace, mlp->settings.threads);
    for (int64_t first = 0; first < tokens; first += pass.chunk) {
        pass.routes.tokens = mk_min(pass.chunk, tokens - first);
        pass.segment.x = x + first * spec->input;
        pass.y = y + first * spec->output;
        pass.gates = gates ? gates + first * spec->experts : NULL;
        MK_TRY(mk_parallel_region(threads, run_chunk, &pass, error));
    }
    return MOEKIT_OK;
}

static moekit_status check_input(const moekit_mlp *mlp, const moekit_workspace *workspace,
                                 const float *x, int64_t tokens, moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    return MOEKIT_OK;
}

moekit_status moekit_mlp_forward(const moekit_mlp *mlp, moekit_workspace *workspace, const float *x,
                                 int64_t tokens, float *y, float *gates, moekit_error *error) {
    MK_TRY(check_input(mlp, workspace, x, tokens, error));
    MK_REQUIRE_IF(tokens, y, error);
    return run(mlp, workspace, NULL, x, tokens, y, gates, error);
}

moekit_status moekit_mlp_tape_forward(const moekit_mlp *mlp, moekit_workspace *workspace,
                                      moekit_mlp_tape *tape, const float *x, int64_t tokens,
                                      float *y, float *gates, moekit_error *error) {
    MK_REQUIRE(tape, error);
    tape->serial = 0;
    MK_TRY(check_input(mlp, workspace, x, tokens, error));
    MK_REQUIRE_IF(tokens, y, error);
    MK_TRY(mk_mlp_tape_prepare(tape, &mlp->spec, x, tokens, error));
    MK_TRY(run(mlp, workspace, tape, x, tokens, y, gates, error));
    tape->serial = mlp->serial;
    tape->steps = mlp->steps;
    return MOEKIT_OK;
}

struct logits {
    int64_t count;
    float *values;
};

static void carve_logits(void *object, struct mk_arena *arena) {
    struct logits *logits = object;
    logits->values = MK_TAKE(arena, float, logits->count);
}

moekit_status moekit_mlp_route(const moekit_mlp *mlp, moekit_workspace *workspace, const float *x,
                               int64_t tokens, int32_t *ids, float *weights, moekit_error *error) {
    MK_TRY(check_input(mlp, workspace, x, tokens, error));
    MK_REQUIRE_IF(tokens, ids, error);
    MK_REQUIRE_IF(tokens, weights, error);
    const moekit_mlp_spec *spec = &mlp->spec;
    int64_t chunk = mk_chunk_tokens(tokens, spec->experts * (int64_t)sizeof(float));
    struct logits logits = {.count = chunk * spec->experts};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve_logits, &logits, error));
    for (int64_t first = 0; first < tokens; first += chunk) {
        MK_TRY(mk_check_interrupt(error));
        struct mk_mlp_routes routes = {mk_min(chunk, tokens - first), logits.values,
                                       ids + first * spec->top_k,
                                       .weights = weights + first * spec->top_k};
        MK_TRY(route(mlp, workspace, x + first * spec->input, &routes, error));
    }
    return MOEKIT_OK;
}
