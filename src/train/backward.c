/* moekit_backward(): checks what is asked for, then goes through the experts, a wrapped layer's
 * other steps, and both routers. */
#include "base/sized.h"
#include "threads/parallel.h"
#include "train/routing_backward.h"
#include "train/segment.h"
#include "train/tape.h"
#include "train/wrapper_backward.h"

struct call {
    const struct mk_saved_pass *saved;
    moekit_workspace *workspace;
    const float *dy, *given_dlogits;
    float *routing_weights;
    moekit_matrix_gradient routers[MK_EXPERT_KINDS];
    struct mk_expert_gradients experts;
    struct mk_wrapper_backward outer;

    bool through_router[MK_EXPERT_KINDS];
    float *dy_copy, *dlogits[MK_EXPERT_KINDS];
};

static moekit_status complete_stride(int64_t *stride, int64_t dense_floats, moekit_error *error) {
    MK_TRY(mk_check_range("a stride", *stride, 0, (int64_t)1 << 40, error));
    if (*stride % sizeof(float))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "a stride of %" PRId64 " bytes is not a whole number of floats", *stride);
    if (!*stride) *stride = dense_floats * (int64_t)sizeof(float);
    return MOEKIT_OK;
}

/* `weights` is the first of `count` experts' matrices, or NULL if the pass did not use them. */
static moekit_status complete_target(moekit_matrix_gradient *target,
                                     const struct mk_weights *weights, int64_t count,
                                     moekit_error *error) {
    if (!mk_gradient_wanted(target)) return MOEKIT_OK;
    if (!weights || !mk_source_exists(&weights->source))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the taped pass used no such matrix");
    for (int64_t e = 0; target->bias && e < count; e++)
        if (!mk_has_bias(weights + e * MK_PROJECTIONS))
            return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the matrix has no bias");
    const moekit_matrix *matrix = &weights->source.matrix;
    MK_TRY(complete_stride(&target->expert_stride, matrix->rows * matrix->columns, error));
    MK_TRY(complete_stride(&target->row_stride, matrix->columns, error));
    MK_TRY(complete_stride(&target->column_stride, 1, error));
    MK_TRY(complete_stride(&target->bias_expert_stride, matrix->rows, error));
    return complete_stride(&target->bias_stride, 1, error);
}

static moekit_status complete_targets(struct call *call, moekit_error *error) {
    static const char *const names[] = {"gate", "up", "down", "router"};
    const struct mk_saved_pass *r = call->saved;
    int64_t experts = r->layer->info.experts;
    for (int c = 0; c < MK_EXPERT_KINDS; c++)
        for (int p = 0; p <= MK_PROJECTIONS; p++) {
            bool router = p == MK_PROJECTIONS;
            bool routed = c == MK_ROUTED;
            bool used = routed ? !router || r->routed_here : r->shared;
            const struct mk_weights *weights =
                router ? mk_router_weights(r->layer, c)
                       : mk_expert_weights(r->layer, routed ? 0 : experts, p);
            moekit_status status =
                complete_target(router ? &call->routers[c] : &call->experts.matrices[c][p],
                                used ? weights : NULL, routed && !router ? experts : 1, error);
            if (status == MOEKIT_OK) continue;
            mk_add_context(error, "the gradient '%s%s'", routed ? "" : "shared_", names[p]);
            return status;
        }
    return MOEKIT_OK;
}

static moekit_status complete_outer_targets(struct call *call, moekit_error *error) {
    const struct mk_saved_pass *r = call->saved;
    struct mk_wrapper_backward *outer = &call->outer;
    bool routed = outer->forward->routed;
    for (int p = 0; p < MK_LATENT_PROJECTIONS; p++) {
        moekit_status status = complete_target(
            &outer->latent[p], routed ? mk_latent_weights(r->layer, p) : NULL, 1, error);
        if (status == MOEKIT_OK) continue;
        mk_add_context(error, "the gradient 'latent_%s'", p == MK_LATENT_IN ? "in" : "out");
        return status;
    }
    const bool used[MK_NORM_PLACES] = {r->routed_here, routed, routed, r->shared, routed, true};
    for (int place = 0; place < MK_NORM_PLACES; place++)
        if (outer->gains[place] && !(used[place] && r->layer->norms[place].gain_rows))
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "the gradient '%s': the taped pass used no such gain",
                           mk_norm_names[place]);
    return MOEKIT_OK;
}

static void carve(void *object, struct mk_arena *arena) {
    struct call *call = object;
    const struct mk_saved_pass *r = call->saved;
    const moekit_layer_info *info = &r->layer->info;
    call->outer.matmuls = mk_matmul_queue_take(&r->layer->settings, call->workspace, arena);
    mk_wrapper_backward_take(&call->outer, arena);
    if (call->outer.dx == call->dy) call->dy_copy = MK_TAKE(arena, float, r->tokens * info->hidden);
    float **dweights = call->experts.dweights;
    dweights[MK_ROUTED] = call->routing_weights;
    if (call->through_router[MK_ROUTED]) {
        if (!call->routing_weights)
            dweights[MK_ROUTED] = MK_TAKE(arena, float, r->tokens * r->top_k);
        call->dlogits[MK_ROUTED] = MK_TAKE(arena, float, r->tokens * info->experts);
    }
    if (call->through_router[MK_SHARED])
        dweights[MK_SHARED] = call->dlogits[MK_SHARED] = MK_TAKE(arena, float, r->tokens);
}

static void begin_tokens(const void *context, struct mk_range range) {
    const struct call *call = context;
    int64_t hidden = call->saved->layer->info.hidden;
    int64_t top_k = call->saved->top_k;
    int64_t at = range.begin * hidden;
    int64_t token_bytes = (range.end - range.begin) * (int64_t)sizeof(float);
    float *dweights = call->experts.dweights[MK_ROUTED];
    if (call->dy_copy) memcpy(call->dy_copy + at, call->dy + at, token_bytes * hidden);
    if (call->outer.dx) memset(call->outer.dx + at, 0, token_bytes * hidden);
    if (dweights) memset(dweights + range.begin * top_k, 0, token_bytes * top_k);
}

static void route_back(const void *context, struct mk_range range) {
    const struct call *call = context;
    const struct mk_saved_pass *r = call->saved;
    int64_t experts = r->layer->info.experts;
    for (int64_t t = range.begin; call->dlogits[MK_ROUTED] && t < range.end; t++) {
        float *dlogits = call->dlogits[MK_ROUTED] + t * experts;
        for (int64_t e = 0; e < experts; e++)
            dlogits[e] = call->given_dlogits ? call->given_dlogits[t * experts + e] : 0;
        mk_route_token_backward(&r->layer->routing, r->logits + t * experts, r->ids + t * r->top_k,
                                call->experts.dweights[MK_ROUTED] + t * r->top_k, dlogits);
    }
    for (int64_t t = range.begin; call->dlogits[MK_SHARED] && t < range.end; t++) {
        float sigmoid = r->weights[MK_SHARED][t];
        call->dlogits[MK_SHARED][t] *= sigmoid * (1 - sigmoid);
    }
}

static moekit_status pass_router(const struct call *call, int kind, moekit_error *error) {
    const struct mk_saved_pass *r = call->saved;
    if (kind == MK_ROUTED && r->layer->info.has_router_norm)
        return mk_normed_router_backward(&call->outer, &call->routers[kind], call->dlogits[kind],
                                         error);
    return mk_matrix_backward(&call->outer, mk_router_weights(r->layer, kind), &call->routers[kind],
                              r->x[MK_SHARED], call->dlogits[kind], call->outer.dx, true, error);
}

static moekit_status pass_experts(struct call *call, moekit_error *error) {
    const struct mk_saved_pass *r = call->saved;
    struct mk_wrapper_backward *outer = &call->outer;
    const float *dy = call->dy_copy ? call->dy_copy : call->dy;
    const float *dsums[MK_EXPERT_KINDS] = {dy, dy};
    call->experts.dx[MK_ROUTED] = call->experts.dx[MK_SHARED] = outer->dx;
    if (r->layer->wrapped)
        MK_TRY(mk_wrapper_end_backward(outer, dy, dsums, &call->experts.dx[MK_ROUTED], error));
    MK_TRY(mk_backward_in_segments(r, call->workspace, dsums, &call->experts, error));
    return r->layer->wrapped ? mk_wrapper_begin_backward(outer, error) : MOEKIT_OK;
}

static moekit_status run(struct call *call, moekit_error *error) {
    const struct mk_saved_pass *r = call->saved;
    bool routers_used[MK_EXPERT_KINDS] = {r->routed_here,
                                          r->shared && r->layer->info.has_shared_router};
    for (int c = 0; c < MK_EXPERT_KINDS; c++)
        call->through_router[c] =
            routers_used[c] && (call->outer.dx || mk_gradient_wanted(&call->routers[c]) ||
                                (c == MK_ROUTED && call->outer.gains[MK_ROUTER_NORM]));
    MK_TRY(mk_pages_carve(&call->workspace->scratch[MK_SCRATCH_SAVED_PASS], carve, call, error));
    int threads = mk_workspace_threads(call->workspace, r->layer->settings.threads);
    mk_parallel(threads, r->tokens, begin_tokens, call);
    for (int place = 0; !call->outer.accumulate && place < MK_NORM_PLACES; place++) {
        const struct mk_norm *norm = &r->layer->norms[place];
        if (call->outer.gains[place])
            memset(call->outer.gains[place], 0, norm->gain_rows * norm->width * sizeof(float));
    }
    MK_TRY(pass_experts(call, error));
    mk_parallel(threads, r->tokens, route_back, call);
    for (int c = 0; c < MK_EXPERT_KINDS; c++)
        if (call->through_router[c]) MK_TRY(pass_router(call, c, error));
    return MOEKIT_OK;
}

moekit_status moekit_backward(const moekit_layer *layer, moekit_workspace *workspace,
                              const moekit_tape *tape, const float *dy, const float *dlogits,
                              int64_t tokens, const moekit_gradients *gradients,
                              moekit_error *error) {
    MK_TRY(mk_check_trainable(layer, error));
    MK_REQUIRE(workspace, error);
    MK_REQUIRE(tape, error);
    if (tape->layer_identity && tape->layer_identity != layer->identity)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the tape holds another layer's forward pass");
    MK_TRY(mk_check_tape(tape, tokens, error));
    MK_REQUIRE_IF(tokens, dy, error);
    if (dlogits && !tape->saved.routed_here)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "dlogits is given, but the taped pass did not use the router");
    moekit_gradients g;
    MK_TRY(mk_sized_read(&g, sizeof g, gradients, "gradients", error));
    struct call call = {
        &tape->saved,
        workspace,
        dy,
        dlogits,
        g.routing_weights,
        {g.router, g.shared_router},
        .experts = {.output_gains = {g.output_norm, g.shared_output_norm},
                    .matrices = {{g.gate, g.up, g.down},
                                 {g.shared_gate, g.shared_up, g.shared_down}},
                    .accumulate = g.accumulate},
        .outer = {&tape->wrapper, tape->saved.x[MK_SHARED],
                  mk_workspace_threads(workspace, layer->settings.threads), .dx = g.x,
                  .latent = {g.latent_in, g.latent_out},
                  .gains = {g.router_norm, g.input_norm, g.output_norm, g.shared_output_norm,
                            g.sum_norm, g.final_norm},
                  .accumulate = g.accumulate},
    };
    MK_TRY(complete_targets(&call, error));
    MK_TRY(complete_outer_targets(&call, error));
    return run(&call, error);
}
