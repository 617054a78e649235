/* The backward pass: first the router, then each segment from its last linear layer to its
 * first. */
#include "base/vectors.h"
#include "mlp/tape.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

/* A linear layer needs the gradients of its weight, its bias and its input, and of its norm's gain
 * and shift. */
enum { GEMMS_PER_LINEAR = 5 };

struct backward {
    struct mk_mlp_segment segment;
    const moekit_mlp_tape *tape;
    float *gradients;
    const float *dy, *dgates, *given_dlogits;
    float *dx;
    int64_t capacity;
    float *dweights, *dlogits; /* of all tokens */

    /* These have one row per position in the segment, as wide as the current depth needs. */
    float *dresults;         /* the gradient of the linear layer's output */
    float *dinputs;          /* the gradient of its input */
    float *dshifts, *dgains; /* each position's term of those gradients */
};

static void carve(void *object, struct mk_arena *arena) {
    struct backward *pass = object;
    const moekit_mlp_tape *tape = pass->tape;
    const moekit_mlp_spec *spec = &tape->spec;
    int64_t rows = pass->capacity;
    int64_t widest_input = mk_max(spec->input, spec->hidden);
    int64_t widest_result = mk_max(spec->hidden, spec->output);
    pass->segment.gemms = MK_TAKE(arena, struct mk_gemm, spec->experts * GEMMS_PER_LINEAR);
    pass->dweights = MK_TAKE(arena, float, tape->routes.tokens * spec->top_k);
    pass->dlogits = MK_TAKE(arena, float, tape->routes.tokens * spec->experts);
    pass->dresults = MK_TAKE(arena, float, rows *widest_result);
    pass->dinputs = MK_TAKE(arena, float, rows *widest_input);
    pass->dshifts = MK_TAKE(arena, float, rows *widest_input); /* swaps with dinputs */
    pass->dgains = MK_TAKE(arena, float, rows * spec->hidden);
    if (tape->recompute) mk_mlp_activations_carve(&pass->segment.activations, spec, rows, arena);
    else pass->segment.activations = tape->activations;
}

static struct mk_gemm adding(struct mk_gemm gemm) {
    gemm.add = true;
    return gemm;
}

/* Lists the GEMMs of one linear layer's backward pass, and returns their number. `dinput` may be
 * NULL. */
static int64_t list_gemms(const struct backward *pass, struct mk_mlp_linear linear, int64_t tokens,
                          const float *input, const float *dresult, float *dinput,
                          struct mk_gemm *gemms) {
    struct mk_linear_shape shape = {tokens, linear.rows, linear.columns};
    gemms[0] =
        adding(mk_gemm_weight_gradient(shape, dresult, input, pass->gradients + linear.weight));
    gemms[1] = adding(mk_gemm_bias_gradient(shape, dresult, pass->gradients + linear.bias));
    if (!dinput) return 2;
    gemms[2] =
        mk_gemm_input_gradient(shape, dresult, pass->segment.mlp->values + linear.weight, dinput);
    return 3;
}

static void differentiate_weights(const void *context, struct mk_range range) {
    const struct backward *pass = context;
    const moekit_mlp_spec *spec = &pass->tape->spec;
    const struct mk_mlp_routes *routes = &pass->tape->routes;
    for (int64_t request = range.begin; request < range.end; request++) {
        int64_t token = request / spec->top_k;
        const float *dy = pass->dy + token * spec->output;
        const float *output = routes->outputs + routes->positions[request] * spec->output;
        double sum = pass->dgates ? pass->dgates[token * spec->experts + routes->ids[request]] : 0;
        for (int64_t i = 0; i < spec->output; i++) sum += (double)dy[i] * output[i];
        pass->dweights[request] = (float)sum;
    }
}

/* Writes dx, to which the experts then add. */
static moekit_status run_router(const struct backward *pass, moekit_error *error) {
    const moekit_mlp *mlp = pass->segment.mlp;
    moekit_workspace *workspace = pass->segment.workspace;
    const struct mk_mlp_routes *routes = &pass->tape->routes;
    int64_t requests = routes->tokens * mlp->spec.top_k;
    mk_parallel(mk_mlp_threads(mlp, workspace, requests * mlp->spec.output), requests,
                differentiate_weights, pass);
    size_t bytes = routes->tokens * mlp->spec.experts * sizeof(float);
    if (pass->given_dlogits) memcpy(pass->dlogits, pass->given_dlogits, bytes);
    else memset(pass->dlogits, 0, bytes);
    MK_TRY(moekit_route_backward(&mlp->routing, routes->logits, routes->ids, pass->dweights,
                                 routes->tokens, pass->dlogits, error));
    int64_t count = list_gemms(pass, mk_mlp_router(&mlp->spec), routes->tokens, pass->tape->x,
                               pass->dlogits, pass->dx, pass->segment.gemms);
    return mk_gemms(&mlp->settings, workspace, pass->segment.gemms, count, error);
}

static void spread_dy(const void *context, struct mk_range range) {
    const struct backward *pass = context;
    const moekit_mlp_spec *spec = &pass->tape->spec;
    const struct mk_mlp_routes *routes = &pass->tape->routes;
    for (int64_t row = range.begin; row < range.end; row++) {
        int64_t request = routes->requests[pass->segment.begin + row];
        const float *dy = pass->dy + request / spec->top_k * spec->output;
        float *doutput = pass->dresults + row * spec->output;
        for (int64_t i = 0; i < spec->output; i++) doutput[i] = routes->weights[request] * dy[i];
    }
}

static void differentiate_norms(const void *context, struct mk_range range) {
    const struct backward *pass = context;
    const struct mk_mlp_segment *segment = &pass->segment;
    for (int64_t row = range.begin; row < range.end; row++) {
        struct mk_layer_norm norm = mk_mlp_norm_at(segment, segment->begin + row);
        int64_t kept = mk_mlp_row(segment, segment->begin + row);
        int64_t at = row * norm.columns;
        segment->mlp->settings.kernels.norm.backward(
            &norm, segment->activations.normed + kept * norm.columns,
            segment->activations.scales[kept], pass->dshifts + at, pass->dgains + at,
            pass->dresults + at);
    }
}

static moekit_status multiply(const struct backward *pass, moekit_error *error) {
    const struct mk_mlp_segment *segment = &pass->segment;
    const moekit_mlp *mlp = segment->mlp;
    bool needs_dinputs = segment->depth > 0 || pass->dx;
    int64_t count = 0;
    for (int64_t expert = 0; expert < mlp->spec.experts; expert++) {
        struct mk_mlp_batch batch = mk_mlp_batch(segment, expert);
        if (!batch.shape.tokens) continue;
        struct mk_mlp_linear linear = batch.linear;
        int64_t row = batch.first - segment->begin;
        count += list_gemms(
            pass, linear, batch.shape.tokens, mk_mlp_linear_input(segment, batch.first),
            pass->dresults + row * linear.rows,
            needs_dinputs ? pass->dinputs + row * linear.columns : NULL, segment->gemms + count);
        if (segment->depth == mk_mlp_last(&mlp->spec)) continue;
        segment->gemms[count++] = adding(mk_gemm_bias_gradient(
            batch.shape, pass->dgains + row * linear.rows, pass->gradients + linear.gain));
        segment->gemms[count++] = adding(mk_gemm_bias_gradient(
            batch.shape, pass->dshifts + row * linear.rows, pass->gradients + linear.shift));
    }
    return mk_gemms(&mlp->settings, segment->workspace, segment->gemms, count, error);
}

static moekit_status run_segment(struct backward *pass, moekit_error *error) {
    struct mk_mlp_segment *segment = &pass->segment;
    const moekit_mlp_spec *spec = &pass->tape->spec;
    int64_t count = segment->end - segment->begin;
    int threads = mk_mlp_threads(segment->mlp, segment->workspace, count * spec->hidden);
    if (pass->tape->recompute) {
        segment->activations.first = segment->begin;
        MK_TRY(mk_mlp_run_experts(segment, NULL, error));
    }
    segment->depth = mk_mlp_last(spec);
    mk_parallel(threads, count, spread_dy, pass);
    MK_TRY(multiply(pass, error));
    while (segment->depth-- > 0) {
        float *dactive = pass->dinputs;
        pass->dinputs = pass->dshifts;
        pass->dshifts = dactive;
        mk_parallel(threads, count, differentiate_norms, pass);
        MK_TRY(multiply(pass, error));
    }
    for (int64_t row = 0; pass->dx && row < count; row++) {
        int64_t token = segment->routes->requests[segment->begin + row] / spec->top_k;
        mk_add_scaled(pass->dx + token * spec->input, 1, pass->dinputs + row * spec->input,
                      spec->input);
    }
    return MOEKIT_OK;
}

static moekit_status run(void *context, moekit_error *error) {
    struct backward *pass = context;
    int64_t positions = pass->tape->routes.tokens * pass->tape->spec.top_k;
    MK_TRY(run_router(pass, error));
    for (struct mk_mlp_segment *segment = &pass->segment; segment->begin < positions;
         segment->begin = segment->end) {
        MK_TRY(mk_check_interrupt(error));
        segment->end = mk_segment_end(segment->routes->offsets, pass->tape->spec.experts,
                                      segment->begin, pass->capacity);
        MK_TRY(run_segment(pass, error));
    }
    return MOEKIT_OK;
}

static moekit_status check_match(const moekit_mlp *mlp, const moekit_mlp_tape *tape, int64_t tokens,
                                 moekit_error *error) {
    MK_TRY(mk_mlp_check_tape(tape, tokens, error));
    if (tape->serial != mlp->serial)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the tape's forward pass was of another model");
    if (tape->steps == mlp->steps) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "a step has changed the parameters since the tape's forward pass");
}

moekit_status moekit_mlp_backward(moekit_mlp *mlp, moekit_workspace *workspace,
                                  const moekit_mlp_tape *tape, const float *dy, const float *dgates,
                                  const float *dlogits, int64_t tokens, float *dx,
                                  moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(check_match(mlp, tape, tokens, error));
    if (tokens == 0) return MOEKIT_OK;
    MK_REQUIRE(dy, error);
    struct backward pass = {.segment = {mlp, workspace, &tape->routes, .x = tape->x},
                            .tape = tape,
                            .gradients = mlp->gradients,
                            .dy = dy,
                            .dgates = dgates,
                            .given_dlogits = dlogits,
                            .dx = dx,
                            .capacity =
                                mk_mlp_segment_capacity(&mlp->spec, tokens * mlp->spec.top_k)};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve, &pass, error));
    return mk_parallel_region(mk_workspace_threads(workspace, mlp->settings.threads), run, &pass,
                              error);
}
