/* The routed scale is in the routing weights, which both sides read, so it is applied once. */
#include "gpu/cpu_share.h"

#include "cache/cache.h"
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
    share->demands = MK_TAKE(arena, struct mk_demand, tokens * requests->top_k);
}

/* A cache sees only the CPU's requests, but its profile must know of all. */
static moekit_status tell_profile(const struct mk_cached_layer *cached_layer,
                                  const struct mk_demand *demands, int64_t count,
                                  moekit_error *error) {
    if (!cached_layer || !cached_layer->profiled) return MOEKIT_OK;
    MK_TRY(mk_cache_lock(cached_layer->cache, error));
    mk_profile_observe(cached_layer->profiled, demands, count, 0);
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

moekit_status mk_fetch_cpu_share(const struct mk_device_pass *pass, struct mk_cpu_share *share,
                                 moekit_error *error) {
    const moekit_layer *layer = pass->layer;
    struct mk_stream on = pass->on;
    int64_t tokens = pass->requests.tokens;
    int64_t count = tokens * pass->requests.top_k;
    *share = (struct mk_cpu_share){.pass = pass};
    MK_TRY(mk_pages_carve(&pass->workspace->scratch[MK_SCRATCH_CPU_SHARE], carve, share, error));
    MK_TRY(moekit_device_download(on.device, on.stream, share->ids, pass->ids, count * 4, error));
    int64_t taken = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t id = share->ids[i];
        bool valid = id >= 0 && id < mk_stored_experts(layer);
        if (valid) layer->offloaded->uses[id]++;
        if (valid && !mk_device_holds(layer, id)) {
            share->requests++;
            continue;
        }
        if (valid) share->demands[taken++] = (struct mk_demand){id, 1};
        share->ids[i] = -1;
    }
    MK_TRY(tell_profile(layer->cached_layer, share->demands, taken, error));
    if (!share->requests) return MOEKIT_OK;
    MK_TRY(moekit_device_download(on.device, on.stream, share->routing_weights,
                                  pass->routing_weights, count * 4, error));
    return fetch_input(share, error);
}

moekit_status mk_run_cpu_share(const struct mk_cpu_share *share, moekit_device_array addend,
                               moekit_error *error) {
    const struct mk_device_pass *pass = share->pass;
    int64_t tokens = pass->requests.tokens;
    MK_TRY(mk_submit(pass->on, error));
    struct mk_experts_io io = {tokens,          pass->requests.top_k,
                               share->ids,      share->routing_weights,
                               .x = {share->x}, .y = {share->x}};
    MK_TRY(mk_experts_on_cpu(pass->layer, pass->workspace, &io, error));
    pass->on.device->cpu_requests += share->requests;
    return moekit_device_upload(pass->on.device, pass->on.stream, addend, share->x,
                                tokens * pass->width * 4, error);
}
