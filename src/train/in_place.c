/* Layers that read their caller's weights at each call, so that an optimizer's step needs no
 * packing. */
#include "train/waves.h"

static moekit_status run_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                 bool shared, const float *x, int64_t tokens, const int32_t *ids,
                                 const float *weights, int64_t slots, float *y,
                                 moekit_error *error) {
    int64_t hidden = layer->info.hidden;
    int64_t chunk = mk_chunk_tokens(tokens, (hidden + 4 * slots) * (int64_t)sizeof(float));
    for (int64_t done = 0; done < tokens; done += chunk) {
        struct mk_record r = {layer, mk_min(chunk, tokens - done), slots,
                              .shared = shared && layer->info.shared_width};
        MK_TRY(
            mk_record_begin(&r, &workspace->scratch[MK_SCRATCH_RECORD], x + done * hidden, error));
        if (slots) mk_record_copy_routing(&r, ids + done * slots, weights + done * slots);
        MK_TRY(mk_record_sort(&r, workspace, error));
        MK_TRY(mk_forward_in_waves(&r, workspace, y + done * hidden, error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_layer_create_trainable(const moekit_layer_spec *spec,
                                            const moekit_options *options, moekit_layer **layer,
                                            moekit_error *error) {
    MK_TRY(mk_spec_layer(spec, (struct mk_shard){0}, true, options, layer, error));
    const struct mk_store *store = &(*layer)->store;
    for (int64_t i = 0; i < store->count - MK_CLASSES; i++)
        if (store->weights[i].in_place) (*layer)->experts_in_place = run_experts;
    return MOEKIT_OK;
}
