/* Layers that read their caller's weights at each call, so that an optimizer's step needs no
 * packing. */
#include "train/segment.h"

static moekit_status run_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                 const struct mk_experts_io *io, moekit_error *error) {
    int64_t token_floats = mk_sums_per_token(layer) * mk_widest_sum(layer) + 4 * io->top_k;
    int64_t chunk = mk_chunk_tokens(io->tokens, token_floats * (int64_t)sizeof(float));
    for (int64_t done = 0; done < io->tokens; done += chunk) {
        struct mk_experts_io part = mk_io_part(layer, *io, done, mk_min(chunk, io->tokens - done));
        struct mk_saved_pass r = {layer, part.tokens, part.top_k, .shared = part.shared};
        MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_SAVED_PASS], mk_saved_pass_take, &r,
                              error));
        mk_saved_pass_copy_input(&r, part.x);
        mk_saved_pass_copy_routing(&r, part.ids, part.weights);
        MK_TRY(mk_saved_pass_sort(&r, workspace, error));
        MK_TRY(mk_forward_in_segments(&r, workspace, part.y, error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_layer_create_trainable(const moekit_layer_spec *spec,
                                            const moekit_options *options, moekit_layer **layer,
                                            moekit_error *error) {
    MK_TRY(mk_spec_layer(spec, (struct mk_shard){0}, true, options, layer, error));
    const struct mk_store *store = &(*layer)->store;
    for (int64_t i = 0; i < mk_expert_matrices(*layer); i++)
        if (store->weights[i].in_place) (*layer)->experts_in_place = run_experts;
    return MOEKIT_OK;
}
