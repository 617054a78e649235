#include "train/saved_pass.h"

#include "experts/permute.h"

void mk_saved_pass_take(void *saved, struct mk_arena *arena) {
    struct mk_saved_pass *r = saved;
    const moekit_layer_info *info = &r->layer->info;
    int64_t requests[MK_EXPERT_KINDS] = {r->tokens * r->top_k, r->tokens * r->shared};
    r->x[MK_ROUTED] = r->x[MK_SHARED] = MK_TAKE(arena, float, r->tokens * info->hidden);
    if (r->layer->wrapped)
        r->x[MK_ROUTED] = MK_TAKE(arena, float, r->tokens * r->layer->kinds[MK_ROUTED].width);
    r->logits = MK_TAKE(arena, float, r->routed_here ? r->tokens * info->experts : 0);
    r->ids = MK_TAKE(arena, int32_t, requests[MK_ROUTED]);
    r->offsets = MK_TAKE(arena, int64_t, info->experts + 2);
    r->requests = MK_TAKE(arena, int64_t, requests[MK_ROUTED]);
    for (int c = 0; c < MK_EXPERT_KINDS; c++) {
        r->weights[c] = MK_TAKE(arena, float, requests[c]);
        for (int p = mk_first_projection(r->layer); r->keeps && p <= MOEKIT_UP; p++)
            r->kept[c][p] =
                MK_TAKE(arena, float, requests[c] * r->layer->kinds[c].intermediate_size);
    }
}

void mk_saved_pass_copy_input(const struct mk_saved_pass *saved,
                              const float *const x[MK_EXPERT_KINDS]) {
    for (int c = 0; saved->tokens && c < mk_sums_per_token(saved->layer); c++)
        if (x[c])
            memcpy(saved->x[c], x[c], saved->tokens * saved->layer->kinds[c].width * sizeof(float));
}

void mk_saved_pass_copy_routing(const struct mk_saved_pass *saved, const int32_t *ids,
                                const float *weights) {
    int64_t requests = saved->tokens * saved->top_k;
    if (!requests) return;
    memcpy(saved->ids, ids, requests * sizeof *ids);
    memcpy(saved->weights[MK_ROUTED], weights, requests * sizeof *weights);
}

moekit_status mk_saved_pass_sort(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                 moekit_error *error) {
    int64_t experts = saved->layer->info.experts;
    mk_sort(saved->ids, saved->tokens * saved->top_k, experts, saved->offsets, saved->requests);
    saved->offsets[experts + 1] = saved->offsets[experts] + saved->tokens * saved->shared;
    if (!saved->shared) return MOEKIT_OK;
    return moekit_shared_weights(saved->layer, workspace, saved->x[MK_SHARED], saved->tokens,
                                 saved->weights[MK_SHARED], error);
}
