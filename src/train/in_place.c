/* Layers that read their caller's weights at each call, so that an optimizer's step needs no
 * packing. */
#include "train/segment.h"

static moekit_status run_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                 bool shared, const float *x, int64_t tokens, const int32_t *ids,
                                 const float *weights, int64_t top_k, float *y,
                                 moekit_error *error) {
    int64_t hidden = layer->info.hidden;
    int64_t chunk = mk_chunk_tokens(tokens, (hidden + 4 * top_k) * (int64_t)sizeof(float));
    for (int64_t done = 0; done < tokens; done += chunk) {
        struct mk_saved_pass r = {layer, mk_min(chunk, tokens - done), top_k,
                                  .shared = shared && layer->info.shared_intermediate_size};
        MK_TRY(mk_saved_pass_begin(&r, &workspace->scratch[MK_SCRATCH_SAVED_PASS],
                                   x + done * hidden, error));
        if (top_k) mk_saved_pass_copy_routing(&r, ids + done * top_k, weights + done * top_k);
        MK_TRY(mk_saved_pass_sort(&r, workspace, error));
        MK_TRY(mk_forward_in_segments(&r, workspace, y + done * hidden, error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_layer_create_trainable(const moekit_layer_spec *spec,
                                            const moekit_options *options, moekit_layer **layer,
                                            moekit_error *error) {
    MK_TRY(mk_spec_layer(spec, (struct mk_shard){0}, true, options, layer, error));
    const struct mk_store *store = &(*layer)->store;
    for (int64_t i = 0; i < store->count - MK_EXPERT_KINDS; i++)
        if (store->weights[i].in_place) (*layer)->experts_in_place = run_experts;
    return MOEKIT_OK;
}
