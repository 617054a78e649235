#include "gpu/pass.h"

#include "gpu/cpu_share.h"
#include "gpu/residual.h"

void mk_cut_pass(struct mk_device_pass *pass, bool has_residual, int64_t tokens,
                 struct mk_cutter *cutter) {
    const moekit_layer *layer = pass->layer;
    int64_t dense_bytes = pass->computes * tokens * pass->width * 4;
    bool weighs_shared = mk_pass_has_shared(pass) && layer->info.has_shared_router;
    pass->starts = mk_cut(cutter, tokens * 4);
    pass->shared_logits = mk_cut(cutter, weighs_shared ? tokens * 4 : 0);
    if (pass->routing) mk_cut_routing(pass, tokens, cutter);
    pass->outputs = MK_NO_ARRAY;
    layer->offloaded->backend->workspace(pass, tokens, cutter);
    bool keeps_sums = !pass->outputs.memory && (has_residual || mk_pass_is_split(pass));
    pass->summed = mk_cut(cutter, keeps_sums ? dense_bytes : 0);
    pass->addend = mk_cut(cutter, mk_pass_is_split(pass) ? dense_bytes : 0);
    pass->wave_ids =
        mk_cut(cutter, mk_pass_is_cached(pass) ? tokens * pass->requests.top_k * 4 : 0);
}

moekit_status mk_combine(const struct mk_device_pass *pass, moekit_device_array summed,
                         moekit_device_array addend, const struct mk_destination *to,
                         moekit_error *error) {
    struct mk_gpu_combine a = {pass->requests, {.hidden = (int32_t)pass->width}, to->type};
    if (to->residual) a.around = mk_streams_of(to->residual);
    return MK_LAUNCH(pass->on, mk_kernel_combine_tokens, pass->requests.tokens, a, error,
                     mk_pass_weights(pass), pass->ids, mk_output_weights(pass), pass->shared_logits,
                     pass->starts, pass->outputs, summed, addend, to->gates, to->y, to->next_weight,
                     to->next_normed);
}

/* For a layer with a budget of its own, whose experts move only in moekit_device_place(). */
static moekit_status fetch_cpu_share(const struct mk_device_pass *pass, struct mk_cpu_share *share,
                                     moekit_error *error) {
    const struct mk_device_layer *placed = pass->layer->offloaded;
    MK_TRY(mk_fetch_routing(pass, share, error));
    for (const struct mk_demand *d = share->demands; d < share->demands + share->demand_count;
         d++) {
        placed->uses[d->expert] += d->tokens;
        share->on_cpu[d->expert] = !placed->on_device[d->expert];
    }
    return mk_fetch_cpu_share(share, error);
}

moekit_status mk_run_pass(struct mk_device_pass *pass, const struct mk_destination *to,
                          moekit_error *error) {
    struct mk_cpu_share share = {0};
    if (mk_pass_is_split(pass)) MK_TRY(fetch_cpu_share(pass, &share, error));
    bool combines = pass->outputs.memory || to->residual || share.requests;
    pass->sums = combines ? pass->summed : to->y;
    pass->sums_type = combines ? MK_GPU_TYPE_F32 : to->type;
    MK_TRY(pass->layer->offloaded->backend->run(pass, error));
    if (share.requests) {
        MK_TRY(mk_submit(pass->on, error));
        MK_TRY(mk_compute_cpu_share(&share, error));
        MK_TRY(mk_send_cpu_share(&share, error));
    }
    if (!combines) return MOEKIT_OK;
    return mk_combine(pass, pass->summed, share.requests ? pass->addend : MK_NO_ARRAY, to, error);
}
