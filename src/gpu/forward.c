/* The whole layer on a device: the order of its kernels, and the arrays between them. */
#include "base/sized.h"
#include "gpu/call.h"
#include "gpu/pass.h"
#include "gpu/scratch.h"
#include "gpu/staging.h"
#include "gpu/streams.h"

enum { X, Y, TOKEN_IDS, IDS, SHARES, CARRIED, NEXT_WEIGHT, NEXT_NORMED, ARGUMENTS };

struct forward {
    moekit_device_call call;
    struct mk_argument list[ARGUMENTS];
    struct mk_arguments arguments;
    bool computes, split; /* it runs experts; and the CPU some of them */

    struct mk_device_pass pass;
    struct mk_device_routing routing;
    struct mk_device_experts experts;
    struct mk_device_reading reading;
    moekit_device_array ids, shares; /* unless the caller has arrays for them */
    moekit_device_array mixed, gates, summed, addend;
};

static void list_arguments(struct forward *f) {
    const moekit_device_call *call = &f->call;
    const moekit_residual *residual = call->residual;
    int64_t row = 4 * (residual ? mk_streams_size(residual) : f->pass.layer->info.hidden);
    int routing = call->routed ? MK_IN : MK_OUT;
    const struct mk_argument list[ARGUMENTS] = {
        [X] = {call->x, row, .flow = residual ? MK_IN | MK_OUT : MK_IN},
        [Y] = {call->y, row, .flow = MK_OUT},
        [TOKEN_IDS] = {call->token_ids, 4, .flow = MK_IN},
        [IDS] = {call->ids, 4 * call->slots, .flow = routing},
        [SHARES] = {call->weights, 4 * call->slots, .flow = routing},
        [CARRIED] = {call->carried, residual ? mk_carried_size(residual) * 4 : 0, .flow = MK_IN},
        [NEXT_WEIGHT] = {call->next_weight, row, .flow = MK_IN | MK_WHOLE},
        [NEXT_NORMED] = {call->next_normed, row, .flow = MK_OUT},
    };
    memcpy(f->list, list, sizeof list);
    f->arguments = (struct mk_arguments){f->pass.on, call->on_host, f->list, ARGUMENTS};
}

/* Tiles pay once the experts have more than one request each, or the shared one many. */
static bool takes_few_form(const struct mk_gpu_requests *requests, int64_t tokens) {
    if (tokens <= MK_DEVICE_FEW_TOKENS || requests->per_token == 0) return true;
    return tokens <= 4 * MK_DEVICE_FEW_TOKENS && tokens * requests->slots <= requests->experts;
}

static void cut(void *object, int64_t tokens, struct mk_cutter *cutter) {
    struct forward *f = object;
    struct mk_device_pass *pass = &f->pass;
    const moekit_layer *layer = pass->layer;
    const moekit_residual *residual = f->call.residual;
    int64_t dense_bytes = tokens * layer->info.hidden * 4;
    bool fast = f->computes && layer->settings.precision == MOEKIT_PRECISION_FAST;
    bool shared = pass->requests.per_token > pass->requests.slots;
    pass->few = takes_few_form(&pass->requests, tokens);
    enum mk_gpu_narrow form = !fast ? MK_GPU_NO_NARROW : pass->few ? MK_GPU_INT8 : MK_GPU_BF16;
    mk_arguments_cut(&f->arguments, tokens, cutter);
    pass->rows = mk_cut_rows(cutter, tokens, layer->info.hidden, form, true);
    pass->starts = mk_cut(cutter, tokens * 4);
    pass->shared_logits = mk_cut(cutter, shared && layer->info.has_shared_router ? tokens * 4 : 0);
    f->ids = mk_cut(cutter, tokens * f->call.slots * 4);
    f->shares = mk_cut(cutter, tokens * f->call.slots * 4);
    if (!f->call.routed) mk_cut_routing(pass, &f->routing, tokens, cutter);
    if (f->computes) f->experts = mk_cut_experts(pass, tokens, cutter);
    f->summed = mk_cut(cutter, pass->few && (residual || f->split) ? dense_bytes : 0);
    f->addend = mk_cut(cutter, f->split ? dense_bytes : 0);
    if (!residual) return;
    f->reading = mk_cut_reading(residual, tokens, cutter);
    f->mixed = mk_cut(cutter, dense_bytes);
    f->gates = mk_cut(cutter, tokens * residual->info.gates * 4);
}

static moekit_status multiply_routers(const struct forward *f, moekit_error *error) {
    const struct mk_device_pass *pass = &f->pass;
    int64_t router = mk_router_weights(pass->layer, MK_ROUTED) - pass->layer->store.weights;
    struct mk_target routed = {router, pass->requests.experts, MK_GPU_AS_IT_IS, 1,
                               f->routing.logits};
    struct mk_target shared = {router + MK_SHARED, 1, MK_GPU_AS_IT_IS, 1, pass->shared_logits};
    return mk_multiply_plain(pass->on, mk_pass_weights(pass), &pass->rows, pass->requests.tokens,
                             routed, shared, NULL, error);
}

static moekit_status compute(const struct forward *f, moekit_error *error) {
    const struct mk_device_pass *pass = &f->pass;
    const moekit_residual *residual = f->call.residual;
    struct mk_cpu_share share = {0};
    if (f->split) MK_TRY(mk_fetch_cpu_share(pass, &share, error));
    bool combines = !pass->few || residual || share.requests;
    MK_TRY(mk_run_experts(pass, &f->experts, combines ? f->summed : f->list[Y].now, error));
    if (share.requests) MK_TRY(mk_run_cpu_share(&share, f->addend, error));
    if (!combines) return MOEKIT_OK;
    struct mk_gpu_combine a = {pass->requests, {.hidden = pass->rows.columns}};
    if (residual) a.around = mk_streams_of(residual);
    return MK_LAUNCH(
        pass->on, mk_kernel_combine_tokens, pass->requests.tokens, a, error, mk_pass_weights(pass),
        pass->ids, pass->shares, pass->shared_logits, pass->starts, f->experts.outputs, f->summed,
        share.requests ? f->addend : MK_NO_ARRAY, f->gates, f->list[residual ? X : Y].now,
        f->list[NEXT_WEIGHT].now, f->list[NEXT_NORMED].now);
}

static moekit_status run_chunk(struct forward *f, int64_t first, int64_t tokens,
                               moekit_error *error) {
    struct mk_device_pass *pass = &f->pass;
    const struct mk_argument *list = f->list;
    const moekit_residual *residual = f->call.residual;
    MK_TRY(mk_arguments_begin(&f->arguments, first, tokens, error));
    pass->requests.tokens = (int32_t)tokens;
    pass->x = residual ? f->mixed : list[X].now;
    pass->ids = list[IDS].now.memory ? list[IDS].now : f->ids;
    pass->shares = list[SHARES].now.memory ? list[SHARES].now : f->shares;
    if (residual)
        MK_TRY(mk_read_streams(pass->on, residual, &f->reading, list[X].now, list[CARRIED].now,
                               tokens, pass->x, f->gates, error));
    MK_TRY(mk_prepare_rows(pass->on, pass->x, tokens, &pass->rows, pass->starts, error));
    MK_TRY(multiply_routers(f, error));
    if (!f->call.routed)
        MK_TRY(mk_route_chunk(pass, &f->routing, list[TOKEN_IDS].now,
                              f->call.tokens - first - tokens, error));
    if (f->computes) MK_TRY(compute(f, error));
    return mk_arguments_end(&f->arguments, first, tokens, error);
}

/* A copy or a wait would spoil the caller's capture, with a far less helpful message. */
static moekit_status check_capture(const struct forward *f, moekit_error *error) {
    const char *obstacle = !f->pass.layer->offloaded->loaded
                               ? "loading the layer: call it once before"
                           : f->call.on_host          ? "arrays on the host"
                           : f->split                 ? "experts that are left to the CPU"
                           : f->call.departure        ? "a departure"
                           : f->routing.rule.resident ? "a list of resident experts"
                                                      : NULL;
    return obstacle ? mk_fail(error, MOEKIT_ERR_ARGUMENT, "a graph cannot capture %s", obstacle)
                    : MOEKIT_OK;
}

static moekit_status run(struct forward *f, moekit_error *error) {
    struct mk_device_pass *pass = &f->pass;
    const moekit_layer *layer = pass->layer;
    const moekit_device_call *call = &f->call;
    f->computes = call->y.memory || call->residual;
    f->split = f->computes && call->slots && layer->offloaded->split;
    bool shared = f->computes && call->part != MOEKIT_ROUTED_EXPERTS && layer->info.shared_width;
    pass->on = (struct mk_stream){layer->offloaded->device, call->stream};
    pass->requests = (struct mk_gpu_requests){
        0, (int32_t)call->slots, (int32_t)call->slots + shared, (int32_t)layer->info.experts};
    list_arguments(f);
    bool capturing = false;
    MK_TRY(mk_is_capturing(pass->on, &capturing, error));
    if (capturing) MK_TRY(check_capture(f, error));
    MK_TRY(mk_upload_layer(layer, error));
    int64_t chunk = mk_device_chunk(cut, f, call->tokens);
    MK_TRY(mk_device_carve(pass->workspace, pass->on.device, capturing, cut, f, chunk, error));
    for (int64_t done = 0; done < call->tokens; done += chunk)
        MK_TRY(run_chunk(f, done, mk_min(chunk, call->tokens - done), error));
    return MOEKIT_OK;
}

moekit_status moekit_device_forward(const moekit_layer *layer, moekit_workspace *workspace,
                                    const moekit_device_call *call, moekit_error *error) {
    struct forward f = {.pass = {.layer = layer, .workspace = workspace}};
    MK_TRY(mk_call_read(layer, call, &f.call, &f.routing.rule, error));
    MK_REQUIRE(workspace, error);
    moekit_routing_stats total;
    if (f.call.departure) {
        MK_TRY(mk_sized_read(&total, sizeof total, f.call.departure, "the departure", error));
        f.routing.departure = &total;
    }
    if (f.call.tokens) MK_TRY(run(&f, error));
    if (f.call.departure) mk_sized_write(f.call.departure, &total, sizeof total);
    return MOEKIT_OK;
}

moekit_status moekit_device_open(const moekit_device_options *options, moekit_device **device,
                                 moekit_error *error) {
    static const struct mk_offload offload = {
        mk_adopt_layer, mk_adopt_residual, mk_release_layer,      mk_release_residual,
        mk_load_layer,  mk_device_holds,   moekit_device_forward, mk_read_host_streams};
    return mk_device_open(options, &offload, device, error);
}
