/* The CUDA back end's arrays and launches. A GEMV is three kernels. A GEMM is five, and two more
 * for a shared expert. Each but the first may start while the one before it is still running. */
#include "gpu/backend.h"
#include "gpu/scratch.h"

_Static_assert(MK_CUDA_MAX_GEMV_TOKENS * sizeof(uint32_t) <= MK_SCRATCH_ZEROS,
               "each token has a counter");

enum { GEMMS = 2 * MK_CUDA_KINDS };

static bool takes_gemv(const struct mk_device_pass *pass) {
    return pass->cuda.tilings[MK_ROUTED].form == MK_CUDA_GEMV;
}

static int64_t requests_of(const struct mk_device_pass *pass, int kind, int64_t tokens) {
    return tokens * (kind == MK_SHARED ? mk_pass_has_shared(pass) : pass->requests.top_k);
}

static int64_t experts_of(const struct mk_device_pass *pass, int kind) {
    return kind == MK_SHARED ? 1 : pass->requests.experts;
}

/* Every expert that is asked for may end in a short tile. */
static int32_t max_tiles(const struct mk_device_pass *pass, int kind, int64_t tokens) {
    int64_t requests = requests_of(pass, kind, tokens);
    int64_t tile_tokens = pass->cuda.tilings[kind].tile_tokens;
    return (int32_t)((requests + mk_min(requests, experts_of(pass, kind)) * (tile_tokens - 1)) /
                     tile_tokens);
}

static void *cut(struct mk_cutter *cutter, int64_t count, int64_t element_bytes) {
    return mk_cuda_address(mk_cut(cutter, count * element_bytes));
}

static void cut_gemm(struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter) {
    struct mk_cuda_call *c = &pass->cuda.call;
    int64_t experts = pass->requests.experts;
    for (int kind = 0; kind < MK_CUDA_KINDS; kind++) {
        struct mk_cuda_experts *e = &c->kinds[kind];
        e->tile_tokens = pass->cuda.tilings[kind].tile_tokens;
        e->tiles = cut(cutter, max_tiles(pass, kind, tokens), sizeof *e->tiles);
        e->outputs = cut(cutter, requests_of(pass, kind, tokens) * c->padded_hidden, 2);
    }
    c->counter_count = (int32_t)experts + GEMMS;
    c->counts = cut(cutter, c->counter_count * MK_CUDA_COUNT_STRIDE, 4);

    /* Only a top-k never gives a token the same expert twice. */
    bool repeats = !pass->routing || pass->layer->routing.token_experts;
    c->list_capacity = (int32_t)(tokens * (repeats ? pass->requests.top_k : 1));
    c->lists = cut(cutter, experts * c->list_capacity, 4);
    c->positions = cut(cutter, tokens * pass->requests.per_token, 4);
    c->first_rows = cut(cutter, experts, 4);
}

static void workspace(struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter) {
    const moekit_device *device = pass->on.device;
    const struct mk_cuda_weights *weights = &pass->layer->offloaded->cuda;
    int64_t hidden = pass->layer->info.hidden;
    struct mk_cuda_call *c = &pass->cuda.call;
    *c = (struct mk_cuda_call){.hidden = (int32_t)hidden,
                               .padded_hidden = (int32_t)mk_round_up(hidden, MK_CUDA_K_BLOCK),
                               .router = weights->router,
                               .device_index = weights->device_index,
                               .arrivals = mk_cuda_address(cutter->whole)};
    bool gemv_fits =
        tokens <= MK_CUDA_MAX_GEMV_TOKENS && pass->requests.per_token <= MK_CUDA_MAX_GEMV_WARPS;
    for (int kind = 0; kind < MK_CUDA_KINDS; kind++) {
        c->kinds[kind] = weights->kinds[kind];
        pass->cuda.tilings[kind] = mk_cuda_choose_tiling(
            &device->cuda, &device->properties, &c->kinds[kind], gemv_fits ? tokens : 0,
            requests_of(pass, kind, tokens), experts_of(pass, kind));
    }
    if (!pass->computes) return;
    c->requests = cut(cutter, tokens * pass->requests.per_token, sizeof *c->requests);
    c->input = cut(cutter, tokens * c->padded_hidden, 2);
    for (int kind = 0; kind < MK_CUDA_KINDS; kind++)
        c->kinds[kind].activated =
            cut(cutter, requests_of(pass, kind, tokens) * c->kinds[kind].columns, 2);
    if (!takes_gemv(pass)) cut_gemm(pass, tokens, cutter);
}

static moekit_status launch(const struct mk_device_pass *pass, const struct mk_cuda_call *c,
                            enum mk_kernel kernel, int64_t blocks, int threads, bool overlaps,
                            moekit_error *error) {
    int routing_warps =
        kernel == mk_kernel_gemm_dispatch ? threads / MK_GPU_LANES : kernel == mk_kernel_gemv_route;
    int shared_bytes = c->chooses * routing_warps * MK_CUDA_EXPERT_ROOM(c->rule.experts) * 8;
    return mk_launch(pass->on,
                     (struct mk_launch){kernel, blocks, c, sizeof *c, .threads = threads,
                                        .shared_bytes = shared_bytes, .overlaps = overlaps},
                     error);
}

static moekit_status launch_gemv_route(const struct mk_device_pass *pass,
                                       const struct mk_cuda_call *c, moekit_error *error) {
    int64_t blocks = (int64_t)c->shape.tokens * (c->last_logit - c->first_logit + 1);
    return launch(pass, c, mk_kernel_gemv_route, blocks, MK_CUDA_ROUTER_THREADS, false, error);
}

static moekit_status launch_logits(const struct mk_device_pass *pass, const struct mk_cuda_call *c,
                                   moekit_error *error) {
    int64_t rows = c->last_logit - c->first_logit;
    int64_t large = mk_ceil_div(rows, 64) * mk_ceil_div(c->shape.tokens, 32);
    int64_t small = mk_ceil_div(rows, 16) * mk_ceil_div(c->shape.tokens, 8);

    /* Large tiles read far less, but only pay once they keep enough multiprocessors busy. */
    bool is_large = 3 * large >= pass->on.device->properties.multiprocessors;
    return launch(pass, c, is_large ? mk_kernel_logits_64x32 : mk_kernel_logits_16x8,
                  is_large ? large : mk_max(small, 1), MK_CUDA_ROUTER_THREADS, false, error);
}

/* Whether a warp can apply the rule. If not, the portable kernel comes between logits and requests.
 */
static bool warp_can_choose(const struct mk_device_pass *pass, const struct mk_gpu_route *rule) {
    bool common = rule->score != MK_GPU_SPARSEMIXER && !rule->fixed_experts &&
                  !rule->bias_on_logits && rule->logit_cap == 0 &&
                  pass->layer->routing.renormalize_epsilon == 0;
    return common && rule->experts <= MK_CUDA_MAX_EXPERTS && rule->top_k <= MK_CUDA_MAX_TOP_K &&
           rule->groups <= MK_CUDA_MAX_GROUPS && !rule->revised_tokens &&
           !pass->routing->routing_stats;
}

/* Fills in what changes from one chunk to the next. */
static void describe_chunk(struct mk_device_pass *pass) {
    const moekit_device_array *tables = pass->layer->offloaded->weights.tables;
    struct mk_cuda_call *c = &pass->cuda.call;
    c->shape = pass->requests;
    c->x = mk_cuda_address(pass->x);
    c->x_type = pass->x_type;
    c->starts = mk_cuda_address(pass->starts);
    c->ids = mk_cuda_address(pass->ids);
    c->weights = mk_cuda_address(pass->routing_weights);
    c->shared_logits = mk_cuda_address(pass->shared_logits);
    c->first_logit = pass->routing ? 0 : c->shape.experts;
    c->last_logit = c->shape.experts + (c->shared_logits != NULL);
    if (pass->slots.table.memory) {
        mk_cuda_use_slots(pass->layer, &pass->slots, &c->kinds[MK_ROUTED]);
        c->device_index = mk_cuda_address(pass->slots.table);
    }
    for (int kind = 0; kind < MK_CUDA_KINDS && !takes_gemv(pass); kind++)
        c->kinds[kind].max_tiles = max_tiles(pass, kind, c->shape.tokens);
    if (!pass->routing) return;
    c->logits = mk_cuda_address(pass->routing->logits);
    c->rule = mk_route_rule(pass);
    c->chooses = warp_can_choose(pass, &c->rule);
    c->correction_bias = mk_cuda_address(tables[MK_CORRECTION_BIAS]);
    c->token_experts = mk_cuda_address(tables[MK_TOKEN_EXPERTS]);
    c->token_ids = mk_cuda_address(pass->routing->token_ids);
}

static moekit_status route(struct mk_device_pass *pass, moekit_error *error) {
    describe_chunk(pass);
    struct mk_cuda_call c = pass->cuda.call;
    bool apart = pass->routing && !c.chooses;
    if (takes_gemv(pass) && apart) {
        struct mk_cuda_call only_logits = c;
        only_logits.requests = NULL;
        only_logits.input = NULL;
        MK_TRY(launch_gemv_route(pass, &only_logits, error));
        c.first_logit = c.last_logit;
    }
    if (!takes_gemv(pass)) MK_TRY(launch_logits(pass, &c, error));
    if (apart) MK_TRY(mk_route_chunk(pass, error));
    if (!c.chooses && !pass->computes) return MOEKIT_OK;
    if (takes_gemv(pass)) return launch_gemv_route(pass, &c, error);
    int64_t tokens = c.shape.tokens;
    int64_t blocks =
        mk_ceil_div(tokens, MK_CUDA_TOKEN_THREADS / MK_GPU_LANES) + pass->computes * tokens;
    return launch(pass, &c, mk_kernel_gemm_dispatch, blocks, MK_CUDA_TOKEN_THREADS, true, error);
}

static moekit_status run_gemv(const struct mk_device_pass *pass, struct mk_cuda_call *c,
                              moekit_error *error) {
    const struct mk_cuda_tiling *tiling = &pass->cuda.tilings[MK_ROUTED];
    int64_t tokens = c->shape.tokens;
    int64_t blocks = 0;
    for (int kind = 0; kind < MK_CUDA_KINDS; kind++)
        blocks += requests_of(pass, kind, tokens) * c->kinds[kind].up.row_tiles * MK_CUDA_PANELS;
    if (blocks) {
        const struct mk_cuda_experts *routed = &c->kinds[MK_ROUTED];
        int64_t room =
            (int64_t)pass->on.device->properties.l2_bytes * tiling->prefetch_percent / 100;
        int64_t all = routed->down.trailer / MK_CUDA_PANELS / routed->up.row_tiles;
        c->prefetch_bytes = (int32_t)(mk_min(room / blocks, all) / 128 * 128);
        MK_TRY(launch(pass, c, mk_kernel_gemv_gate_up, blocks, tiling->gate_up_warps * MK_GPU_LANES,
                      true, error));
    }
    c->down_parts = tiling->down_parts;
    while (c->down_parts > 1 && c->shape.per_token * c->down_parts > MK_CUDA_MAX_GEMV_WARPS)
        c->down_parts--;
    int warps = (int)mk_max(1, c->shape.per_token * c->down_parts);
    return launch(pass, c, mk_kernel_gemv_down, tokens * c->padded_hidden / 16,
                  warps * MK_GPU_LANES, true, error);
}

static moekit_status launch_gemm(const struct mk_device_pass *pass, int kind, bool down,
                                 enum mk_cuda_wait wait, moekit_error *error) {
    const struct mk_cuda_call *c = &pass->cuda.call;
    const struct mk_cuda_experts *e = &c->kinds[kind];
    const struct mk_cuda_tiling *tiling = &pass->cuda.tilings[kind];
    const struct mk_gpu_properties *properties = &pass->on.device->properties;
    struct mk_cuda_gemm_shape shape =
        mk_cuda_shape_of(tiling, properties, down ? &e->down : &e->up);
    struct mk_cuda_gemm g = {
        .weights = down ? e->down : e->up,
        .activation = e->activation,
        .activates = !down,
        .input = down ? e->activated : c->input,
        .output = down ? e->outputs : e->activated,
        .input_columns = down ? e->columns : c->padded_hidden,
        .output_columns = down ? c->padded_hidden : e->columns,
        .lists = down || kind == MK_SHARED ? NULL : c->lists,
        .tiles = e->tiles,
        .max_tiles = e->max_tiles,
        .tile_tokens = e->tile_tokens,
        .stages = shape.stages,
        .stage_bytes = shape.stage_bytes,
        .wait = wait,
        .next_job = c->counts + (c->shape.experts + 2 * kind + down) * MK_CUDA_COUNT_STRIDE,
    };
    int64_t blocks = g.max_tiles * mk_ceil_div(g.weights.row_tiles, shape.row_tiles);
    if (tiling->form == MK_CUDA_WGMMA) blocks = mk_min(blocks, properties->multiprocessors);
    return mk_launch(pass->on,
                     (struct mk_launch){shape.kernel, blocks, &g, sizeof g,
                                        .threads = shape.threads,
                                        .shared_bytes = shape.shared_bytes, .overlaps = true},
                     error);
}

/* The shared expert goes first. It has too few tiles to fill the card, so the routed ones join it.
 */
static moekit_status run_gemm(const struct mk_device_pass *pass, const struct mk_cuda_call *c,
                              moekit_error *error) {
    for (int down = 0; down < 2; down++) {
        enum mk_cuda_wait wait = down ? MK_CUDA_WAIT_FOR_INPUT : MK_CUDA_WAIT_FIRST;
        for (int kind = MK_SHARED; kind >= MK_ROUTED; kind--) {
            if (!c->kinds[kind].max_tiles) continue;
            MK_TRY(launch_gemm(pass, kind, down, wait, error));
            wait = MK_CUDA_WAIT_LAST;
        }
    }
    int64_t blocks = c->shape.tokens * mk_ceil_div(c->hidden, 8 * MK_CUDA_TOKEN_THREADS);
    return launch(pass, c, mk_kernel_gemm_combine, blocks, MK_CUDA_TOKEN_THREADS, true, error);
}

static moekit_status run(const struct mk_device_pass *pass, moekit_error *error) {
    moekit_device *device = pass->on.device;
    struct mk_cuda_call c = pass->cuda.call;
    c.y = mk_cuda_address(pass->sums);
    c.y_type = pass->sums_type;
    MK_TRY(takes_gemv(pass) ? run_gemv(pass, &c, error) : run_gemm(pass, &c, error));
    if (pass->uncounted) return MOEKIT_OK;
    _Atomic int64_t *counters[] = {&device->mma_gemv_tokens, &device->mma_gemm_tokens,
                                   &device->wgmma_tokens};
    *counters[pass->cuda.tilings[c.shape.top_k ? MK_ROUTED : MK_SHARED].form] += c.shape.tokens;
    *(takes_gemv(pass) ? &device->gemv_tokens : &device->gemm_tokens) += c.shape.tokens;
    return MOEKIT_OK;
}

const struct mk_backend mk_cuda_backend = {
    mk_cuda_supports,   mk_cuda_expert_bytes, mk_cuda_pack, workspace, route, run,
    mk_cuda_slot_sizes, mk_cuda_fill_slot};
