#include "gpu/pass.h"

/* Every expert that is asked for may end in a short tile. */
static int64_t most_tiles(const struct mk_gpu_requests *requests, int64_t tokens) {
    int64_t count = tokens * requests->per_token;
    return mk_min(count, requests->experts + 1 + count / MK_GPU_TILE_TOKENS);
}

struct mk_device_experts mk_cut_experts(const struct mk_device_pass *pass, int64_t tokens,
                                        struct mk_cutter *cutter) {
    const struct mk_gpu_requests *requests = &pass->requests;
    const moekit_layer_info *info = &pass->layer->info;
    int64_t count = tokens * requests->per_token;
    int64_t width = mk_max(requests->slots ? info->width : 0,
                           requests->per_token > requests->slots ? info->shared_width : 0);
    enum mk_gpu_narrow form = pass->rows.form;
    struct mk_device_experts experts = {
        .activated = mk_cut_rows(cutter, count, width, form, form != MK_GPU_BF16)};
    if (pass->few) return experts;
    experts.counts = mk_cut(cutter, (info->experts + 1) * 4);
    experts.sorted = mk_cut(cutter, count * 4);
    experts.tiles =
        mk_cut(cutter, (1 + most_tiles(requests, tokens)) * (int64_t)sizeof(struct mk_gpu_tile));
    experts.outputs = mk_cut(cutter, count * info->hidden * 4);
    return experts;
}

static struct mk_gpu_product product_for(const struct mk_device_pass *pass, enum mk_gpu_mode mode,
                                         const struct mk_device_rows *input, int64_t columns,
                                         int64_t block_rows) {
    const struct mk_gating *gating = &pass->layer->kinds[MK_ROUTED].gating;
    return (struct mk_gpu_product){
        .requests = pass->requests,
        .mode = mode,
        .narrow = input->form,
        .row_blocks = (int32_t)mk_ceil_div(columns, block_rows),
        .input_steps = input->steps,
        .columns = (int32_t)columns,
        .squares = gating->curve == MK_CURVE_RELU_SQUARED,
        .slope = gating->slope,
        .shift = gating->shift,
        .limit = gating->limit,
        .shared_limit = pass->layer->kinds[MK_SHARED].gating.limit,
    };
}

/* The warps that share one slot's matrix, so that the block's busiest warp has the least to read.
 */
static int32_t down_parts(int64_t slots, int64_t steps) {
    int64_t runs = mk_ceil_div(steps, MK_GPU_RUN_STEPS);
    int32_t best = 1;
    int64_t least = INT64_MAX;
    for (int32_t parts = 1; parts <= MK_GPU_WARPS; parts++) {
        int64_t turns = mk_ceil_div(slots * parts, MK_GPU_WARPS) * mk_ceil_div(runs, parts);
        if (turns < least) best = parts;
        least = mk_min(least, turns);
    }
    return best;
}

static moekit_status run_few(const struct mk_device_pass *pass, const struct mk_device_rows *h,
                             moekit_device_array summed, moekit_error *error) {
    const struct mk_device_rows *x = &pass->rows;
    int64_t tokens = pass->requests.tokens;
    int64_t per_token = pass->requests.per_token;
    struct mk_gpu_product a = product_for(pass, MK_GPU_GATE_UP, x, h->steps * MK_KBLOCK, MK_PANEL);
    a.parts = MK_GPU_WARPS / 2;
    bool four_bits = x->form == MK_GPU_INT8 && pass->layer->offloaded->four_bits;
    enum mk_kernel kernel = four_bits ? mk_kernel_multiply_few_4_bits : mk_kernel_multiply_few;
    if (per_token)
        MK_TRY(MK_LAUNCH(pass->on, kernel, tokens * per_token * a.row_blocks, a, error,
                         mk_pass_weights(pass), x->floats, x->narrow, h->floats, h->narrow,
                         MK_NO_ARRAY, pass->ids, pass->shares, pass->shared_logits));
    a = product_for(pass, MK_GPU_WEIGHING, h, x->columns, MK_PANEL);
    a.parts = down_parts(per_token, h->steps);
    return MK_LAUNCH(pass->on, kernel, tokens * a.row_blocks, a, error, mk_pass_weights(pass),
                     h->floats, h->narrow, summed, MK_NO_ARRAY, pass->starts, pass->ids,
                     pass->shares, pass->shared_logits);
}

static moekit_status run_tiles(const struct mk_device_pass *pass, const struct mk_device_experts *e,
                               moekit_error *error) {
    const struct mk_device_rows *x = &pass->rows;
    const struct mk_device_rows *h = &e->activated;
    struct mk_gpu_requests requests = pass->requests;
    moekit_device_array weights = mk_pass_weights(pass);
    MK_TRY(MK_LAUNCH(pass->on, mk_kernel_count_requests, requests.experts + 1, requests, error,
                     weights, pass->ids, e->counts));
    MK_TRY(MK_LAUNCH(pass->on, mk_kernel_scatter_requests, requests.experts + 1, requests, error,
                     pass->ids, e->counts, e->sorted, e->tiles));
    enum mk_kernel kernel =
        x->form == MK_GPU_BF16 ? mk_kernel_multiply_tile_bf16 : mk_kernel_multiply_tile_f32;
    int64_t tiles = most_tiles(&requests, requests.tokens);
    struct mk_gpu_product a =
        product_for(pass, MK_GPU_GATE_UP, x, h->steps * MK_KBLOCK, MK_GPU_TILE_ROWS / 2);
    MK_TRY(MK_LAUNCH(pass->on, kernel, tiles * a.row_blocks, a, error, weights, x->floats,
                     x->narrow, h->floats, h->narrow, MK_NO_ARRAY, e->tiles, e->sorted));
    a = product_for(pass, MK_GPU_WEIGHING, h, x->columns, MK_GPU_TILE_ROWS);
    return MK_LAUNCH(pass->on, kernel, tiles * a.row_blocks, a, error, weights, h->floats,
                     h->narrow, e->outputs, MK_NO_ARRAY, MK_NO_ARRAY, e->tiles, e->sorted);
}

moekit_status mk_run_experts(const struct mk_device_pass *pass,
                             const struct mk_device_experts *experts, moekit_device_array summed,
                             moekit_error *error) {
    moekit_device *device = pass->on.device;
    MK_TRY(pass->few ? run_few(pass, &experts->activated, summed, error)
                     : run_tiles(pass, experts, error));
    *(pass->few ? &device->few_tokens : &device->tiled_tokens) += pass->requests.tokens;
    return MOEKIT_OK;
}
