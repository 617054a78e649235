/* The calls that do their own routing: moekit_forward() and moekit_layer_prefetch_for(). */
#include "layer/layer.h"
#include "layer/routing_spec.h"
#include "options/workspace.h"
#include "threads/parallel.h"

struct call {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    const float *x;
    const int32_t *token_ids;
    int64_t tokens;
    float *y;

    int64_t chunk; /* tokens */
    int32_t *ids;
    float *weights;
};

static void carve(void *object, struct mk_arena *arena) {
    struct call *call = object;
    call->ids = MK_TAKE(arena, int32_t, call->chunk * call->layer->info.top_k);
    call->weights = MK_TAKE(arena, float, call->chunk * call->layer->info.top_k);
}

static moekit_status run_chunks(void *context, moekit_error *error) {
    const struct call *call = context;
    const moekit_layer *layer = call->layer;
    int64_t top_k = layer->info.top_k;
    for (int64_t done = 0; done < call->tokens; done += call->chunk) {
        int64_t count = mk_min(call->chunk, call->tokens - done);
        int64_t at = done * layer->info.hidden;
        MK_TRY(moekit_route(layer, call->workspace, call->x + at,
                            call->token_ids ? call->token_ids + done : NULL, count, call->ids,
                            call->weights, error));
        MK_TRY(call->y ? moekit_experts(layer, call->workspace, MOEKIT_ALL_EXPERTS, call->x + at,
                                        count, call->ids, call->weights, top_k, call->y + at, error)
                       : moekit_layer_prefetch(layer, call->ids, count * top_k, error));
    }
    return MOEKIT_OK;
}

/* Routes the tokens and runs their experts into y. If y is NULL, it prefetches those experts
 * instead. */
static moekit_status route_and_use(const moekit_layer *layer, moekit_workspace *workspace,
                                   const float *x, const int32_t *token_ids, int64_t tokens,
                                   float *y, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_TRY(mk_check_token_ids(&layer->routing, token_ids, tokens, error));
    int64_t token_bytes = layer->info.top_k * (int64_t)(sizeof(int32_t) + sizeof(float));
    struct call call = {layer,
                        workspace,
                        x,
                        token_ids,
                        tokens,
                        y,
                        .chunk = mk_layer_chunk(layer, tokens, token_bytes)};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve, &call, error));
    int threads = layer->offloaded ? 1 : mk_workspace_threads(workspace, layer->settings.threads);
    return mk_parallel_region(threads, run_chunks, &call, error);
}

moekit_status moekit_forward(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                             const int32_t *token_ids, int64_t tokens, float *y,
                             moekit_error *error) {
    MK_REQUIRE_IF(tokens, y, error);
    if (!layer || !layer->offloaded)
        return route_and_use(layer, workspace, x, token_ids, tokens, y, error);
    moekit_device_call call = mk_host_call(x, token_ids, tokens, y);
    return mk_layer_offload(layer)->forward(layer, workspace, &call, error);
}

moekit_status moekit_layer_prefetch_for(const moekit_layer *layer, moekit_workspace *workspace,
                                        const float *x, const int32_t *token_ids, int64_t tokens,
                                        moekit_error *error) {
    return route_and_use(layer, workspace, x, token_ids, tokens, NULL, error);
}
