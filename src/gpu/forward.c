/* The whole layer on a device: the order of its kernels, and the arrays between them. */
#include "base/sized.h"
#include "gpu/call.h"
#include "gpu/cuda/self_check.h"
#include "gpu/residual.h"
#include "gpu/scratch.h"
#include "gpu/staging.h"
#include "gpu/wrapper.h"

enum { X, Y, TOKEN_IDS, IDS, ROUTING_WEIGHTS, CARRIED, NEXT_WEIGHT, NEXT_NORMED, ARGUMENTS };

struct forward {
    moekit_device_call call;
    struct mk_argument list[ARGUMENTS];
    struct mk_arguments arguments;
    bool split; /* the CPU computes some experts */
    bool wraps; /* `wrapper` computes them, and `pass` only routes */

    struct mk_device_pass pass;
    struct mk_device_wrapper wrapper;
    struct mk_device_routing routing;
    struct mk_device_reading reading;
    moekit_device_array ids, routing_weights; /* unless the caller has arrays for them */
    moekit_device_array mixed, gates;
};

static void list_arguments(struct forward *f) {
    const moekit_device_call *call = &f->call;
    const moekit_residual *residual = call->residual;
    int64_t columns = residual ? mk_streams_size(residual) : f->pass.layer->info.hidden;
    int routing = call->routed ? MK_IN : MK_OUT;
    const struct mk_argument list[ARGUMENTS] = {
        [X] = {call->x, moekit_row_bytes(call->x_format, columns),
               .flow = residual ? MK_IN | MK_OUT : MK_IN},
        [Y] = {call->y, moekit_row_bytes(call->y_format, columns), .flow = MK_OUT},
        [TOKEN_IDS] = {call->token_ids, 4, .flow = MK_IN},
        [IDS] = {call->ids, 4 * call->top_k, .flow = routing},
        [ROUTING_WEIGHTS] = {call->weights, 4 * call->top_k, .flow = routing},
        [CARRIED] = {call->carried, residual ? mk_carried_size(residual) * 4 : 0, .flow = MK_IN},
        [NEXT_WEIGHT] = {call->next_weight, columns * 4, .flow = MK_IN | MK_WHOLE},
        [NEXT_NORMED] = {call->next_normed, columns * 4, .flow = MK_OUT},
    };
    memcpy(f->list, list, sizeof list);
    f->arguments = (struct mk_arguments){f->pass.on, call->on_host, f->list, ARGUMENTS};
}

static void cut(void *object, int64_t tokens, struct mk_cutter *cutter) {
    struct forward *f = object;
    const moekit_residual *residual = f->call.residual;
    mk_arguments_cut(&f->arguments, tokens, cutter);
    f->ids = mk_cut(cutter, tokens * f->call.top_k * 4);
    f->routing_weights = mk_cut(cutter, tokens * f->call.top_k * 4);
    mk_cut_pass(&f->pass, residual, tokens, cutter);
    if (f->wraps) mk_cut_wrapper(&f->wrapper, &f->pass, tokens, cutter);
    if (!residual) return;
    f->reading = mk_cut_reading(residual, tokens, cutter);
    f->mixed = mk_cut(cutter, tokens * f->pass.width * 4);
    f->gates = mk_cut(cutter, tokens * residual->info.gates * 4);
}

static moekit_status compute(struct forward *f, moekit_error *error) {
    const moekit_residual *residual = f->call.residual;
    struct mk_destination to = {f->list[residual ? X : Y].now,
                                (enum mk_gpu_type)f->call.y_format,
                                residual,
                                f->gates,
                                f->list[NEXT_WEIGHT].now,
                                f->list[NEXT_NORMED].now};
    if (f->wraps) return mk_run_wrapper(&f->wrapper, &f->pass, &to, error);
    return f->pass.computes ? mk_run_pass(&f->pass, &to, error) : MOEKIT_OK;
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
    pass->routing_weights =
        list[ROUTING_WEIGHTS].now.memory ? list[ROUTING_WEIGHTS].now : f->routing_weights;
    f->routing.token_ids = list[TOKEN_IDS].now;
    f->routing.later_tokens = f->call.tokens - first - tokens;
    if (residual)
        MK_TRY(mk_read_streams(pass->on, residual, &f->reading, list[X].now, list[CARRIED].now,
                               tokens, pass->x, f->gates, error));
    if (pass->routing || !f->wraps) MK_TRY(pass->layer->offloaded->backend->route(pass, error));
    MK_TRY(compute(f, error));
    return mk_arguments_end(&f->arguments, first, tokens, error);
}

/* A copy or a wait would spoil the caller's capture, with a far less helpful message. */
static moekit_status check_capture(const struct forward *f, moekit_error *error) {
    const char *obstacle = !f->pass.layer->offloaded->loaded
                               ? "loading the layer: call it once before"
                           : f->call.on_host          ? "arrays on the host"
                           : f->split                 ? "experts that are left to the CPU"
                           : f->call.routing_stats    ? "routing_stats"
                           : f->routing.rule.resident ? "a list of resident experts"
                                                      : NULL;
    return obstacle ? mk_fail(error, MOEKIT_ERR_ARGUMENT, "a graph cannot capture %s", obstacle)
                    : MOEKIT_OK;
}

static moekit_status run(struct forward *f, moekit_error *error) {
    struct mk_device_pass *pass = &f->pass;
    const moekit_layer *layer = pass->layer;
    const moekit_device_call *call = &f->call;
    bool computes = call->y.memory || call->residual;
    f->split = computes && call->top_k && layer->offloaded->split;
    f->wraps = computes && (layer->wrapped || layer->offloaded->member);
    f->wrapper.routed = call->part != MOEKIT_SHARED_EXPERT;
    f->wrapper.shared = mk_part_has_shared(layer, call->part);
    pass->computes = computes && !f->wraps;
    pass->width = layer->info.hidden;
    bool shared = pass->computes && f->wrapper.shared;
    pass->routing = call->routed ? NULL : &f->routing;
    pass->x_type = (enum mk_gpu_type)call->x_format;
    pass->on = (struct mk_stream){layer->offloaded->device, call->stream};
    pass->requests = (struct mk_gpu_requests){
        0, (int32_t)call->top_k, (int32_t)call->top_k + shared, (int32_t)layer->info.experts};
    list_arguments(f);
    if (pass->routing) MK_TRY(mk_list_cached_experts(pass, error));
    bool capturing = false;
    MK_TRY(mk_is_capturing(pass->on, &capturing, error));
    if (capturing) MK_TRY(check_capture(f, error));
    MK_TRY(mk_upload_layer(layer, error));
    int64_t chunk = mk_device_chunk(cut, f, call->tokens);
    moekit_status status =
        mk_device_carve(pass->workspace, pass->on, capturing, cut, f, chunk, error);
    if (mk_made_way(layer, status))
        status = mk_device_carve(pass->workspace, pass->on, capturing, cut, f, chunk, error);
    MK_TRY(status);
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
    if (f.call.routing_stats) {
        MK_TRY(mk_sized_read(&total, sizeof total, f.call.routing_stats, "routing_stats", error));
        f.routing.routing_stats = &total;
    }
    if (f.call.tokens) MK_TRY(run(&f, error));
    if (f.call.routing_stats) mk_sized_write(f.call.routing_stats, &total, sizeof total);
    return MOEKIT_OK;
}

moekit_status moekit_device_open(const moekit_device_options *options, moekit_device **device,
                                 moekit_error *error) {
    static const struct mk_offload offload = {
        mk_adopt_layer,      mk_adopt_residual,     mk_release_layer,
        mk_release_residual, mk_load_layer,         mk_await_uploads,
        mk_device_holds,     moekit_device_forward, mk_read_host_streams};
    MK_TRY(mk_device_open(options, &offload, device, error));
    moekit_status status = mk_cuda_start(*device, error);
    if (status == MOEKIT_OK) return MOEKIT_OK;
    moekit_device_close(*device);
    *device = NULL;
    return status;
}
