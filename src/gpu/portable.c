/* The back end that takes every layer on every device: the kernels of gpu/kernels, on weights in
 * the CPU's compute layout. */
#include "gpu/norm.h"

/* Every expert that is asked for may end in a short tile. */
static int64_t max_tiles(const struct mk_gpu_requests *requests, int64_t tokens) {
    int64_t count = tokens * requests->per_token;
    return mk_min(count, requests->experts + 1 + count / MK_GPU_TILE_TOKENS);
}

static bool supports(const moekit_layer *layer) {
    (void)layer;
    return true;
}

static int64_t expert_bytes(const moekit_layer *layer, int64_t expert) {
    return mk_weights_place(mk_expert_weights(layer, expert, 0), MK_PROJECTIONS, NULL);
}

static bool has_four_bits(const moekit_layer *layer) {
    for (int64_t i = 0; i < mk_expert_matrices(layer); i++) {
        const struct mk_weights *weights = &layer->store.weights[i];
        struct mk_packed plan;
        if (mk_source_plan(&weights->source, weights->quantize, &plan) &&
            (plan.layout.bits != 4 || plan.layout.group % MK_KBLOCK || plan.reordered))
            return false;
    }
    return true;
}

static moekit_status pack(const moekit_layer *layer, const struct mk_upload *upload,
                          moekit_error *error) {
    struct mk_device_layer *placed = layer->offloaded;
    placed->four_bits = has_four_bits(layer);
    return mk_upload(placed->device, upload, &placed->weights, error);
}

/* A layer with such a norm has a pass for each kind of expert. */
static enum mk_norm_place output_norm(const struct mk_device_pass *pass) {
    return pass->requests.top_k ? MK_OUTPUT_NORM : MK_SHARED_OUTPUT_NORM;
}

static bool norms_outputs(const struct mk_device_pass *pass) {
    return pass->requests.per_token && pass->layer->norms[output_norm(pass)].width;
}

/* A GEMM pays once the experts have more than one request each, or the shared one has many. It is
 * also the only form that stores each request's output, which a norm needs. */
static bool takes_gemv(const struct mk_device_pass *pass, int64_t tokens) {
    const struct mk_gpu_requests *requests = &pass->requests;
    if (norms_outputs(pass)) return false;
    if (tokens <= MK_PORTABLE_GEMV_TOKENS || requests->per_token == 0) return true;
    return tokens <= 4 * MK_PORTABLE_GEMV_TOKENS && tokens * requests->top_k <= requests->experts;
}

static void workspace(struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter) {
    const struct mk_gpu_requests *requests = &pass->requests;
    const moekit_layer_info *info = &pass->layer->info;
    struct mk_portable_arrays *own = &pass->portable;
    bool fast = pass->computes && mk_quantizes_activations(pass->layer->settings.precision);
    *own = (struct mk_portable_arrays){.gemv = takes_gemv(pass, tokens)};
    enum mk_gpu_narrow form = !fast ? MK_GPU_NO_NARROW : own->gemv ? MK_GPU_INT8 : MK_GPU_BF16;
    own->input = mk_cut_rows(cutter, tokens, pass->width, form, true);
    if (pass->routing && info->has_router_norm)
        own->router_input = mk_cut_rows(cutter, tokens, pass->width, MK_GPU_NO_NARROW, true);
    if (!pass->computes) return;
    int64_t count = tokens * requests->per_token;
    int64_t columns = mk_max(requests->top_k ? info->intermediate_size : 0,
                             mk_pass_has_shared(pass) ? info->shared_intermediate_size : 0);
    own->activated = mk_cut_rows(cutter, count, columns, form, form != MK_GPU_BF16);
    if (own->gemv) return;
    own->counts = mk_cut(cutter, (info->experts + 1) * 4);
    own->sorted = mk_cut(cutter, count * 4);
    own->tiles =
        mk_cut(cutter, (1 + max_tiles(requests, tokens)) * (int64_t)sizeof(struct mk_gpu_tile));
    pass->outputs = mk_cut(cutter, count * pass->width * 4);
}

static moekit_status route(struct mk_device_pass *pass, moekit_error *error) {
    const struct mk_device_rows *input = &pass->portable.input;
    int64_t tokens = pass->requests.tokens;
    int64_t router = mk_router_weights(pass->layer, MK_ROUTED) - pass->layer->store.weights;
    struct mk_target routed = {router, pass->requests.experts, MK_GPU_AS_IT_IS, 1,
                               pass->routing ? pass->routing->logits : MK_NO_ARRAY};
    struct mk_target shared = {router + MK_SHARED, 1, MK_GPU_AS_IT_IS, 1, pass->shared_logits};
    MK_TRY(mk_prepare_rows(pass->on, pass->x, pass->x_type, tokens, input, pass->starts, error));
    const struct mk_device_rows *normed = &pass->portable.router_input;
    if (normed->floats.memory) {
        MK_TRY(mk_device_norm(pass, MK_ROUTER_NORM,
                              (struct mk_norm_input){tokens, pass->x, .type = pass->x_type},
                              (int64_t)normed->kblocks * MK_KBLOCK, normed->floats, error));
        MK_TRY(mk_plain_matmul(pass->on, mk_pass_weights(pass), normed, tokens, routed,
                               (struct mk_target){0}, NULL, error));
        routed.out = MK_NO_ARRAY;
    }
    MK_TRY(mk_plain_matmul(pass->on, mk_pass_weights(pass), input, tokens, routed, shared, NULL,
                           error));
    return pass->routing ? mk_route_chunk(pass, error) : MOEKIT_OK;
}

static struct mk_gpu_matmul matmul_for(const struct mk_device_pass *pass, enum mk_gpu_mode mode,
                                       const struct mk_device_rows *input, int64_t columns,
                                       int64_t block_rows) {
    return (struct mk_gpu_matmul){
        .requests = pass->requests,
        .mode = mode,
        .narrow = input->form,
        .row_blocks = (int32_t)mk_ceil_div(columns, block_rows),
        .input_kblocks = input->kblocks,
        .columns = (int32_t)columns,
        .sums_type = pass->sums_type,
        .activation = mk_activation_of(pass->layer, MK_ROUTED),
        .shared_limit = pass->layer->kinds[MK_SHARED].gating.limit,
    };
}

/* The warps that share one slot's matrix, so that the block's busiest warp has the least to read.
 */
static int32_t down_parts(int64_t top_k, int64_t kblocks) {
    int64_t runs = mk_ceil_div(kblocks, MK_GPU_RUN_KBLOCKS);
    int32_t best = 1;
    int64_t least = INT64_MAX;
    for (int32_t parts = 1; parts <= MK_GPU_WARPS; parts++) {
        int64_t turns = mk_ceil_div(top_k * parts, MK_GPU_WARPS) * mk_ceil_div(runs, parts);
        if (turns < least) best = parts;
        least = mk_min(least, turns);
    }
    return best;
}

static moekit_status run_gemv(const struct mk_device_pass *pass, moekit_error *error) {
    const struct mk_device_rows *x = &pass->portable.input;
    const struct mk_device_rows *h = &pass->portable.activated;
    int64_t tokens = pass->requests.tokens;
    int64_t per_token = pass->requests.per_token;
    struct mk_gpu_matmul a = matmul_for(pass, MK_GPU_GATE_UP, x, h->kblocks * MK_KBLOCK, MK_PANEL);
    a.parts = MK_GPU_WARPS / 2;
    bool four_bits = x->form == MK_GPU_INT8 && pass->layer->offloaded->four_bits;
    enum mk_kernel kernel = four_bits ? mk_kernel_gemv_4_bits : mk_kernel_gemv;
    if (per_token)
        MK_TRY(MK_LAUNCH(pass->on, kernel, tokens * per_token * a.row_blocks, a, error,
                         mk_pass_weights(pass), x->floats, x->narrow, h->floats, h->narrow,
                         mk_input_weights(pass), pass->ids, MK_NO_ARRAY, MK_NO_ARRAY));
    a = matmul_for(pass, MK_GPU_DOWN_SUM, h, x->columns, MK_PANEL);
    a.parts = down_parts(per_token, h->kblocks);
    return MK_LAUNCH(pass->on, kernel, tokens * a.row_blocks, a, error, mk_pass_weights(pass),
                     h->floats, h->narrow, pass->sums, MK_NO_ARRAY, pass->starts, pass->ids,
                     mk_output_weights(pass), pass->shared_logits);
}

static moekit_status run_gemm(const struct mk_device_pass *pass, moekit_error *error) {
    const struct mk_portable_arrays *e = &pass->portable;
    const struct mk_device_rows *x = &e->input;
    const struct mk_device_rows *h = &e->activated;
    struct mk_gpu_requests requests = pass->requests;
    moekit_device_array weights = mk_pass_weights(pass);
    MK_TRY(MK_LAUNCH(pass->on, mk_kernel_count_requests, requests.experts + 1, requests, error,
                     weights, pass->ids, e->counts));
    MK_TRY(MK_LAUNCH(pass->on, mk_kernel_scatter_requests, requests.experts + 1, requests, error,
                     pass->ids, e->counts, e->sorted, e->tiles));
    enum mk_kernel kernel = x->form == MK_GPU_BF16 ? mk_kernel_gemm_bf16 : mk_kernel_gemm_f32;
    int64_t tiles = max_tiles(&requests, requests.tokens);
    struct mk_gpu_matmul a =
        matmul_for(pass, MK_GPU_GATE_UP, x, h->kblocks * MK_KBLOCK, MK_GPU_TILE_ROWS / 2);
    MK_TRY(MK_LAUNCH(pass->on, kernel, tiles * a.row_blocks, a, error, weights, x->floats,
                     x->narrow, h->floats, h->narrow, mk_input_weights(pass), e->tiles, e->sorted));
    a = matmul_for(pass, MK_GPU_DOWN_SUM, h, x->columns, MK_GPU_TILE_ROWS);
    MK_TRY(MK_LAUNCH(pass->on, kernel, tiles * a.row_blocks, a, error, weights, h->floats,
                     h->narrow, pass->outputs, MK_NO_ARRAY, MK_NO_ARRAY, e->tiles, e->sorted));
    if (!norms_outputs(pass)) return MOEKIT_OK;
    struct mk_norm_input outputs = {(int64_t)requests.tokens * requests.per_token, pass->outputs,
                                    .ids = requests.top_k ? pass->ids : MK_NO_ARRAY};
    return mk_device_norm(pass, output_norm(pass), outputs, pass->width, pass->outputs, error);
}

static moekit_status run(const struct mk_device_pass *pass, moekit_error *error) {
    moekit_device *device = pass->on.device;
    bool gemv = pass->portable.gemv;
    MK_TRY(gemv ? run_gemv(pass, error) : run_gemm(pass, error));
    if (!pass->uncounted)
        *(gemv ? &device->gemv_tokens : &device->gemm_tokens) += pass->requests.tokens;
    return MOEKIT_OK;
}

/* A slot holds an expert's block as it is. The table is like the one that a layer's own buffer
 * begins with. */
static struct mk_slot_sizes slot_sizes(const moekit_layer *layer) {
    int64_t block = mk_largest_block(layer);
    return (struct mk_slot_sizes){
        block, mk_expert_matrices(layer) * (int64_t)sizeof(struct mk_gpu_matrix), block, 0};
}

static moekit_status fill_slot(const moekit_layer *layer, const struct mk_slot_fill *fill,
                               moekit_error *error) {
    (void)layer;
    struct mk_stream on = fill->on;
    moekit_device_array slot = mk_array_at(fill->view.slots, fill->slot * fill->view.slot_bytes);
    MK_TRY(moekit_device_upload(on.device, on.stream, slot, fill->block, fill->block_bytes, error));
    struct mk_gpu_matrix *matrices = (struct mk_gpu_matrix *)fill->block;
    for (struct mk_gpu_matrix *m = matrices; m < matrices + MK_PROJECTIONS; m++) {
        int64_t *parts[] = {&m->codes, &m->scales, &m->bias, &m->order};
        for (int i = 0; i < MK_COUNT(parts); i++)
            if (*parts[i]) *parts[i] += slot.offset - fill->view.table.offset;
    }
    int64_t bytes = MK_PROJECTIONS * sizeof *matrices;
    return moekit_device_upload(on.device, on.stream,
                                mk_array_at(fill->view.table, fill->expert * bytes), matrices,
                                bytes, error);
}

const struct mk_backend mk_portable_backend = {supports, expert_bytes, pack,       workspace,
                                               route,    run,          slot_sizes, fill_slot};
