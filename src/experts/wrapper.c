#include "experts/wrapper.h"

#include "base/vectors.h"
#include "experts/sums.h"
#include "matmul/matmul.h"
#include "threads/parallel.h"

moekit_status mk_check_part(const moekit_layer *layer, moekit_experts_part part,
                            moekit_error *error) {
    MK_TRY(mk_check_range("part", part, 0, MOEKIT_SHARED_EXPERT, error));
    bool whole = part == MOEKIT_ALL_EXPERTS ||
                 (part == MOEKIT_ROUTED_EXPERTS && !layer->info.shared_intermediate_size);
    if (whole || !layer->info.has_final_norm) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "this layer's final_norm is over all its experts, so no part can run alone");
}

static float *take_rows(const struct mk_wrapper *wrapper, bool wanted, int64_t width,
                        struct mk_arena *arena) {
    return wanted ? MK_TAKE(arena, float, wrapper->capacity *width) : NULL;
}

void mk_wrapper_take(void *wrapper, struct mk_arena *arena) {
    struct mk_wrapper *w = wrapper;
    const moekit_layer_info *info = &w->layer->info;
    int64_t width = w->layer->kinds[MK_ROUTED].width;
    w->projected = take_rows(w, w->routed && info->latent_size, width, arena);
    w->normed_input = take_rows(w, w->routed && info->has_input_norm, width, arena);
    w->sums[MK_ROUTED] = take_rows(w, w->routed, width, arena);
    w->sums[MK_SHARED] = take_rows(w, w->shared, info->hidden, arena);
    w->normed_sum = take_rows(w, w->routed && info->has_sum_norm, width, arena);
    w->total = take_rows(w, true, info->hidden, arena);
    w->stored_ids = info->identity_experts ? MK_TAKE(arena, int32_t, w->capacity * w->top_k) : NULL;
}

int64_t mk_wrapper_token_bytes(const moekit_layer *layer, int64_t top_k) {
    return (4 * layer->kinds[MK_ROUTED].width + 2 * layer->info.hidden + top_k) * 4;
}

moekit_status mk_wrapper_begin(struct mk_wrapper *w, moekit_workspace *workspace, const float *x,
                               int64_t tokens, const int32_t *ids, const float *weights,
                               moekit_error *error) {
    const moekit_layer *layer = w->layer;
    const float *z = x;
    if (w->projected) {
        MK_TRY(mk_matmul(&layer->settings, workspace, mk_latent_weights(layer, MK_LATENT_IN), x,
                         tokens, w->projected, error));
        z = w->projected;
    }
    if (w->normed_input) {
        mk_norm_rows(&layer->norms[MK_INPUT_NORM],
                     mk_workspace_threads(workspace, layer->settings.threads), z, tokens,
                     w->normed_input);
        z = w->normed_input;
    }
    for (int64_t i = 0; w->stored_ids && i < tokens * w->top_k; i++)
        w->stored_ids[i] = ids[i] < mk_stored_experts(layer) ? ids[i] : -1;
    w->ids = ids;
    w->inner = (struct mk_experts_io){
        .tokens = tokens,
        .top_k = w->top_k,
        .ids = w->stored_ids ? w->stored_ids : ids,
        .weights = weights,
        .shared = w->shared,
        .x = {w->routed ? z : NULL, w->shared ? x : NULL},
        .y = {w->sums[MK_ROUTED], w->sums[MK_SHARED]},
    };
    return MOEKIT_OK;
}

static void complete_routed_sums(const void *context, struct mk_range range) {
    const struct mk_wrapper *w = context;
    const moekit_layer *layer = w->layer;
    int64_t width = layer->kinds[MK_ROUTED].width;
    for (int64_t t = range.begin; t < range.end; t++) {
        float *sum = w->sums[MK_ROUTED] + t * width;
        for (int64_t i = t * w->top_k; w->stored_ids && i < (t + 1) * w->top_k; i++)
            if (w->ids[i] != w->stored_ids[i])
                mk_add_scaled(sum, w->inner.weights[i], w->inner.x[MK_ROUTED] + t * width, width);
        if (w->normed_sum)
            mk_norm_apply(&layer->norms[MK_SUM_NORM], 0, sum, w->normed_sum + t * width);
    }
}

struct ending {
    const struct mk_wrapper *wrapper;
    const float *routed; /* in the hidden width, or NULL */
    float *y;
};

static void write_tokens(const void *context, struct mk_range range) {
    const struct ending *ending = context;
    const struct mk_wrapper *w = ending->wrapper;
    const moekit_layer *layer = w->layer;
    int64_t hidden = layer->info.hidden;
    size_t row_bytes = hidden * sizeof(float);
    for (int64_t at = range.begin * hidden; at < range.end * hidden; at += hidden) {
        float *total = w->total + at;
        if (!ending->routed) memset(total, 0, row_bytes);
        else if (ending->routed != w->total) memcpy(total, ending->routed + at, row_bytes);
        if (w->shared) mk_add_scaled(total, 1, w->sums[MK_SHARED] + at, hidden);
        if (layer->info.has_final_norm)
            mk_norm_apply(&layer->norms[MK_FINAL_NORM], 0, total, ending->y + at);
        else memcpy(ending->y + at, total, row_bytes);
        mk_finish_sums(layer, ending->y + at, hidden);
    }
}

moekit_status mk_wrapper_end(const struct mk_wrapper *w, moekit_workspace *workspace, float *y,
                             moekit_error *error) {
    const moekit_layer *layer = w->layer;
    int64_t tokens = w->inner.tokens;
    int threads =
        mk_threads_for_tokens(mk_workspace_threads(workspace, layer->settings.threads), tokens);
    if (w->routed && (w->stored_ids || w->normed_sum))
        mk_parallel(threads, tokens, complete_routed_sums, w);
    const float *routed = w->normed_sum ? w->normed_sum : w->sums[MK_ROUTED];
    if (w->projected) {
        MK_TRY(mk_matmul(&layer->settings, workspace, mk_latent_weights(layer, MK_LATENT_OUT),
                         routed, tokens, w->total, error));
        routed = w->total;
    }
    mk_parallel(threads, tokens, write_tokens, &(struct ending){w, routed, y});
    return MOEKIT_OK;
}
