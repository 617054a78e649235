/* Calls that route for themselves. */
#include "base/workspace.h"
#include "layer/layer.h"
#include "layer/route.h"

struct choices {
    int64_t tokens, slots;
    int32_t *ids;
    float *weights;
};

static void carve(void *object, struct mk_arena *arena) {
    struct choices *choices = object;
    choices->ids = MK_TAKE(arena, int32_t, choices->tokens * choices->slots);
    choices->weights = MK_TAKE(arena, float, choices->tokens * choices->slots);
}

/* Runs the chosen experts into y, or with no y starts reading them. */
static moekit_status route_and_use(const moekit_layer *layer, moekit_workspace *workspace,
                                   const float *x, const int32_t *token_ids, int64_t tokens,
                                   float *y, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_TRY(mk_check_token_ids(&layer->routing, token_ids, tokens, error));
    int64_t slots = layer->info.slots;
    int64_t chunk =
        mk_layer_chunk(layer, tokens, slots * (int64_t)(sizeof(int32_t) + sizeof(float)));
    struct choices choices = {.tokens = chunk, .slots = slots};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve, &choices, error));
    for (int64_t done = 0; done < tokens; done += chunk) {
        int64_t count = mk_min(chunk, tokens - done);
        int64_t at = done * layer->info.hidden;
        MK_TRY(moekit_route(layer, workspace, x + at, token_ids ? token_ids + done : NULL, count,
                            choices.ids, choices.weights, error));
        MK_TRY(y ? moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x + at, count, choices.ids,
                                  choices.weights, slots, y + at, error)
                 : moekit_layer_prefetch(layer, choices.ids, count * slots, error));
    }
    return MOEKIT_OK;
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
