#include "train/record.h"

#include "layer/dispatch.h"

static void carve(void *object, struct mk_arena *arena) {
    struct mk_record *r = object;
    const moekit_layer_info *info = &r->layer->info;
    int64_t requests[MK_CLASSES] = {r->tokens * r->slots, r->tokens * r->shared};
    r->x = MK_TAKE(arena, float, r->tokens * info->hidden);
    r->logits = MK_TAKE(arena, float, r->routed_here ? r->tokens * info->experts : 0);
    r->ids = MK_TAKE(arena, int32_t, requests[MK_ROUTED]);
    r->offsets = MK_TAKE(arena, int64_t, info->experts + 2);
    r->requests = MK_TAKE(arena, int64_t, requests[MK_ROUTED]);
    for (int c = 0; c < MK_CLASSES; c++) {
        r->weights[c] = MK_TAKE(arena, float, requests[c]);
        for (int p = mk_first_projection(r->layer); r->keeps && p <= MOEKIT_UP; p++)
            r->kept[c][p] = MK_TAKE(arena, float, requests[c] * r->layer->classes[c].width);
    }
}

moekit_status mk_record_begin(struct mk_record *record, struct mk_pages *pages, const float *x,
                              moekit_error *error) {
    MK_TRY(mk_pages_carve(pages, carve, record, error));
    if (record->tokens)
        memcpy(record->x, x, record->tokens * record->layer->info.hidden * sizeof *x);
    return MOEKIT_OK;
}

void mk_record_copy_routing(const struct mk_record *record, const int32_t *ids,
                            const float *weights) {
    int64_t requests = record->tokens * record->slots;
    if (!requests) return;
    memcpy(record->ids, ids, requests * sizeof *ids);
    memcpy(record->weights[MK_ROUTED], weights, requests * sizeof *weights);
}

moekit_status mk_record_sort(const struct mk_record *record, moekit_workspace *workspace,
                             moekit_error *error) {
    int64_t experts = record->layer->info.experts;
    mk_sort(record->ids, record->tokens * record->slots, experts, record->offsets,
            record->requests);
    record->offsets[experts + 1] = record->offsets[experts] + record->tokens * record->shared;
    if (!record->shared) return MOEKIT_OK;
    return moekit_shared_weights(record->layer, workspace, record->x, record->tokens,
                                 record->weights[MK_SHARED], error);
}
