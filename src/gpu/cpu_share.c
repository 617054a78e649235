/* The routed scale is in the routing weights, which both sides read, so it is applied once. */
#include "gpu/cpu_share.h"

#include "cache/cached_layer.h"
#include "experts/experts.h"
#include "options/workspace.h"

static void carve(void *object, struct mk_arena *arena) {
    struct mk_cpu_share *share = object;
    const struct mk_gpu_requests *requests = &share->pass->requests;
    int64_t tokens = requests->tokens;
    share->x = MK_TAKE(arena, float, tokens * share->pass->width);
    if (share->pass->x_type != MK_GPU_TYPE_F32)
        share->narrow_x = MK_TAKE(arena, uint16_t, tokens * share->pass->width);
    share->routing_weights = MK_TAKE(arena, float, tokens * requests->top_k);
    share->ids = MK_TAKE(arena, int32_t, tokens * requests->top_k);
    share->chosen = MK_TAKE(arena, int32_t, tokens * requests->top_k);
    share->demands = MK_TAKE(arena, struct mk_demand, requests->experts);
    share->device_demands = MK_TAKE(arena, struct mk_demand, requests->experts);
    share->on_cpu = MK_TAKE(arena, bool, requests->experts);
}

static int64_t count_of(const struct mk_cpu_share *share) {
    return (int64_t)share->pass->requests.tokens * share->pass->requests.top_k;
}

static bool is_stored(const struct mk_cpu_share *share, int32_t id) {
    return id >= 0 && id < mk_stored_experts(share->pass->layer);
}

moekit_status mk_fetch_routing(const struct mk_device_pass *pass, struct mk_cpu_share *share,
                               moekit_error *error) {
    struct mk_stream on = pass->on;
    int32_t experts = pass->requests.experts;
    *share = (struct mk_cpu_share){.pass = pass};
    MK_TRY(mk_pages_carve(&pass->workspace->scratch[MK_SCRATCH_CPU_SHARE], carve, share, error));
    MK_TRY(moekit_device_download(on.device, on.stream, share->chosen, pass->ids,
                                  count_of(share) * 4, error));
    memset(share->on_cpu, 0, experts);
    for (int32_t e = 0; e < experts; e++) share->demands[e] = (struct mk_demand){e, 0};
    for (int64_t i = 0; i < count_of(share); i++) {
        share->ids[i] = is_stored(share, share->chosen[i]) ? share->chosen[i] : -1;
        if (share->ids[i] >= 0) share->demands[share->ids[i]].tokens++;
    }
    for (int32_t e = 0; e < experts; e++)
        if (share->demands[e].tokens) share->demands[share->demand_count++] = share->demands[e];
    if (pass->layer->cached_layer)
        mk_cached_layer_trace(pass->layer->cached_layer,
                              (struct mk_trace_call){.tokens = pass->requests.tokens,
                                                     .top_k = pass->requests.top_k,
                                                     .ids = share->ids});
    return MOEKIT_OK;
}

/* The host's cache sees only the CPU's requests, but its profile must know of all. It counts the
 * tokens itself if the CPU has any work. */
static moekit_status tell_profile(const struct mk_cpu_share *share, moekit_error *error) {
    const struct mk_cached_layer *cached_layer = share->pass->layer->cached_layer;
    if (!cached_layer || !cached_layer->profiled) return MOEKIT_OK;
    int64_t count = 0;
    for (int64_t i = 0; i < share->demand_count; i++)
        if (!share->on_cpu[share->demands[i].expert])
            share->device_demands[count++] = share->demands[i];
    MK_TRY(mk_cache_lock(cached_layer->cache, error));
    mk_profile_observe(cached_layer->profiled, share->device_demands, count,
                       share->requests ? 0 : share->pass->requests.tokens);
    mk_cache_unlock(cached_layer->cache);
    return MOEKIT_OK;
}

static moekit_status fetch_input(const struct mk_cpu_share *share, moekit_error *error) {
    const struct mk_device_pass *pass = share->pass;
    struct mk_stream on = pass->on;
    int64_t count = pass->requests.tokens * pass->width;
    if (pass->x_type == MK_GPU_TYPE_F32)
        return moekit_device_download(on.device, on.stream, share->x, pass->x, count * 4, error);
    MK_TRY(
        moekit_device_download(on.device, on.stream, share->narrow_x, pass->x, count * 2, error));
    for (int64_t i = 0; i < count; i++)
        share->x[i] =
            (pass->x_type == MK_GPU_TYPE_F16 ? mk_from_f16 : mk_from_bf16)(share->narrow_x[i]);
    return MOEKIT_OK;
}

moekit_status mk_fetch_cpu_share(struct mk_cpu_share *share, moekit_error *error) {
    struct mk_stream on = share->pass->on;
    for (int32_t *id = share->ids; id < share->ids + count_of(share); id++)
        if (*id >= 0 && share->on_cpu[*id]) share->requests++;
        else *id = -1;
    MK_TRY(tell_profile(share, error));
    if (!share->requests) return MOEKIT_OK;
    MK_TRY(moekit_device_download(on.device, on.stream, share->routing_weights,
                                  share->pass->routing_weights, count_of(share) * 4, error));
    return fetch_input(share, error);
}

moekit_status mk_compute_cpu_share(const struct mk_cpu_share *share, moekit_error *error) {
    const struct mk_device_pass *pass = share->pass;
    struct mk_experts_io io = {pass->requests.tokens,  pass->requests.top_k, share->ids,
                               share->routing_weights, .x = {share->x},      .y = {share->x}};
    MK_TRY(mk_experts_on_cpu(pass->layer, pass->workspace, &io, error));
    pass->on.device->cpu_requests += share->requests;
    return MOEKIT_OK;
}

moekit_status mk_send_cpu_share(const struct mk_cpu_share *share, moekit_error *error) {
    const struct mk_device_pass *pass = share->pass;
    return moekit_device_upload(pass->on.device, pass->on.stream, pass->addend, share->x,
                                pass->requests.tokens * pass->width * 4, error);
}
