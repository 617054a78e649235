#include "gpu/cache/waves.h"

#include "gpu/cache/claim.h"
#include "gpu/cpu_share.h"
#include "options/workspace.h"
#include "os/clock.h"
#include "os/process.h"

struct waves {
    struct mk_device_pass *pass;
    moekit_device_array y;
    struct mk_cpu_share share;
    struct mk_claim claim;
    int32_t *ids;  /* the chunk's, with -1 for the experts that are not in the wave */
    bool *in_wave; /* [experts] */

    /* Of the streamed waves, which may have a thread to themselves. */
    moekit_status status;
    moekit_error error;
    atomic_bool cancelled;
};

static void carve(void *object, struct mk_arena *arena) {
    struct waves *w = object;
    const struct mk_gpu_requests *requests = &w->pass->requests;
    w->ids = MK_TAKE(arena, int32_t, (int64_t)requests->tokens * requests->top_k);
    w->in_wave = MK_TAKE(arena, bool, requests->experts);
    mk_claim_take(&w->claim, arena);
}

/* An id that is out of range stays, so that the kernels make its token NaN. */
static moekit_status send_ids(struct waves *w, const struct mk_demand *experts, int64_t count,
                              moekit_error *error) {
    struct mk_device_pass *pass = w->pass;
    int64_t requests = (int64_t)pass->requests.tokens * pass->requests.top_k;
    memset(w->in_wave, 0, pass->requests.experts);
    for (int64_t i = 0; i < count; i++) w->in_wave[experts[i].expert] = true;
    for (int64_t i = 0; i < requests; i++) {
        int32_t id = w->share.chosen[i];
        w->ids[i] = id < 0 || id >= pass->requests.experts || w->in_wave[id] ? id : -1;
    }
    pass->ids = pass->wave_ids;
    return moekit_device_upload(pass->on.device, pass->on.stream, pass->ids, w->ids, requests * 4,
                                error);
}

/* The first wave writes the sums, and the others add to them. */
static moekit_status launch_wave(struct waves *w, bool first, moekit_error *error) {
    struct mk_device_pass *pass = w->pass;
    const struct mk_backend *backend = pass->layer->offloaded->backend;
    bool combines = !first || pass->outputs.memory;
    pass->sums = combines ? pass->summed : w->y;
    pass->sums_type = MK_GPU_TYPE_F32;
    pass->uncounted = !first;
    MK_TRY(backend->route(pass, error));
    MK_TRY(backend->run(pass, error));
    if (combines)
        MK_TRY(mk_combine(pass, pass->summed, first ? MK_NO_ARRAY : w->y,
                          &(struct mk_destination){.y = w->y}, error));
    return mk_submit(pass->on, error);
}

static moekit_status stream_wave(struct waves *w, int64_t first, int64_t end, moekit_error *error) {
    struct mk_stream on = w->pass->on;
    MK_TRY(send_ids(w, w->claim.misses + first, end - first, error));
    MK_TRY(mk_claim_await(&w->claim, first, end, error));
    double start = mk_seconds_now();
    MK_TRY(launch_wave(w, false, error));
    MK_TRY(moekit_device_wait(on.device, on.stream, error));
    w->claim.seconds[MK_DEVICE] += mk_seconds_now() - start;
    mk_claim_advance(&w->claim, end);
    return MOEKIT_OK;
}

static void *stream_waves(void *context) {
    struct waves *w = context;
    const struct mk_claim *claim = &w->claim;
    int64_t size = claim->window ? mk_max(1, claim->window / 2) : MK_MOST_WINDOW / 2;
    for (int64_t first = 0; first < claim->transfer_count; first += size) {
        if (w->status != MOEKIT_OK || w->cancelled) break;
        w->status = stream_wave(w, first, mk_min(first + size, claim->transfer_count), &w->error);
    }
    return NULL;
}

static moekit_status compute_on_cpu(struct waves *w, moekit_error *error) {
    double start = mk_seconds_now();
    moekit_status status = mk_compute_cpu_share(&w->share, error);
    w->claim.seconds[MK_CPU] = mk_seconds_now() - start;
    if (status != MOEKIT_OK) w->cancelled = true;
    return status;
}

/* The caller's thread stays with the CPU's experts, because it leads the OpenMP team. */
static moekit_status compute_misses(struct waves *w, moekit_error *error) {
    if (!w->claim.transfer_count) return w->share.requests ? compute_on_cpu(w, error) : MOEKIT_OK;
    if (w->share.requests) {
        pthread_t thread;
        int fault = mk_start_background(&thread, 0, stream_waves, w);
        if (fault)
            return mk_fail(error, MOEKIT_ERR_MEMORY,
                           "cannot start a thread to drive the device: %s", strerror(fault));
        moekit_status status = compute_on_cpu(w, error);
        pthread_join(thread, NULL);
        MK_TRY(status);
    } else {
        stream_waves(w);
    }
    if (w->status != MOEKIT_OK && error) *error = w->error;
    return w->status;
}

static moekit_status compute(struct waves *w, moekit_error *error) {
    struct mk_device_pass *pass = w->pass;
    const struct mk_claim *claim = &w->claim;
    pass->slots = claim->view;
    for (int64_t i = claim->transfer_count; i < claim->miss_count; i++)
        w->share.on_cpu[claim->misses[i].expert] = true;
    MK_TRY(mk_fetch_cpu_share(&w->share, error));
    MK_TRY(send_ids(w, claim->hits, claim->hit_count, error));
    MK_TRY(launch_wave(w, true, error));
    MK_TRY(compute_misses(w, error));
    return w->share.requests ? mk_send_cpu_share(&w->share, error) : MOEKIT_OK;
}

moekit_status mk_run_waves(struct mk_device_pass *pass, moekit_device_array y,
                           moekit_error *error) {
    struct waves w = {pass, y, .claim = {pass->layer, .tokens = pass->requests.tokens}};
    MK_TRY(mk_pages_carve(&pass->workspace->scratch[MK_SCRATCH_WAVES], carve, &w, error));
    MK_TRY(mk_fetch_routing(pass, &w.share, error));
    w.claim.demands = w.share.demands;
    w.claim.count = w.share.demand_count;
    MK_TRY(mk_claim_begin(&w.claim, error));
    moekit_status status = compute(&w, error);
    /* No slot may change hands while a kernel could still read it, not even after a failure. */
    moekit_status waited =
        moekit_device_wait(pass->on.device, pass->on.stream, status == MOEKIT_OK ? error : NULL);
    if (status == MOEKIT_OK) status = waited;
    mk_claim_end(&w.claim, status == MOEKIT_OK);
    pass->slots = (struct mk_slot_view){0};
    if (status != MOEKIT_OK || !w.share.requests) return status;
    return mk_combine(pass, y, pass->addend, &(struct mk_destination){.y = y}, error);
}
