#include "base/workspace.h"
#include "layer/layer.h"
#include "layer/route.h"

struct choices {
    int64_t count;
    int32_t *ids;
    float *weights;
};

static void carve(void *object, struct mk_arena *arena) {
    struct choices *choices = object;
    choices->ids = MK_TAKE(arena, int32_t, choices->count);
    choices->weights = MK_TAKE(arena, float, choices->count);
}

moekit_status moekit_forward(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                             const int32_t *token_ids, int64_t tokens, float *y,
                             moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, y, error);
    MK_TRY(mk_check_token_ids(&layer->routing, token_ids, tokens, error));
    int64_t slots = layer->info.slots;
    int64_t chunk = mk_chunk_tokens(tokens, slots * (int64_t)(sizeof(int32_t) + sizeof(float)));
    struct choices choices = {.count = chunk * slots};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_FORWARD], carve, &choices, error));
    for (int64_t done = 0; done < tokens; done += chunk) {
        int64_t count = mk_min(chunk, tokens - done);
        int64_t at = done * layer->info.hidden;
        MK_TRY(moekit_route(layer, workspace, x + at, token_ids ? token_ids + done : NULL, count,
                            choices.ids, choices.weights, error));
        MK_TRY(moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x + at, count, choices.ids,
                              choices.weights, slots, y + at, error));
    }
    return MOEKIT_OK;
}
