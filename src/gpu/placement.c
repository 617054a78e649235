#include "gpu/placement.h"

#include "cache/cache.h"
#include "gpu/cache/cache.h"
#include "threads/parallel.h"
#include <stdlib.h>

_Static_assert((int)MK_GPU_PROJECTIONS == MK_PROJECTIONS && (int)MK_GPU_GATE == MOEKIT_GATE &&
                   (int)MK_GPU_UP == MOEKIT_UP && (int)MK_GPU_DOWN == MOEKIT_DOWN,
               "kernels index a layer's matrices as its store does");

struct candidate {
    int64_t uses, expert;
};

static int most_used_first(const void *a, const void *b) {
    const struct candidate *first = a;
    const struct candidate *second = b;
    if (first->uses != second->uses) return first->uses > second->uses ? -1 : 1;
    return first->expert < second->expert ? -1 : 1;
}

/* Fills the budget with the most used experts. `uses` stands in for the layer's own counts. */
static moekit_status choose(const moekit_layer *layer, const int64_t *uses, moekit_error *error) {
    struct mk_device_layer *placed = layer->offloaded;
    int64_t experts = layer->info.experts;
    struct candidate *order = malloc(experts * sizeof *order);
    if (!order) return mk_fail_memory(error, "the list of experts");
    for (int64_t e = 0; e < experts; e++)
        order[e] = (struct candidate){uses ? uses[e] : placed->uses[e], e};
    qsort(order, experts, sizeof *order, most_used_first);
    int64_t room = layer->settings.device_memory ? layer->settings.device_memory : INT64_MAX;
    placed->split = false;
    for (int64_t i = 0; i < experts; i++) {
        int64_t expert = order[i].expert;
        int64_t bytes = placed->backend->expert_bytes(layer, expert);
        bool fits = bytes <= room;
        room -= fits ? bytes : 0;
        placed->split |= !fits;
        placed->on_device[expert] = fits;
    }
    free(order);
    return MOEKIT_OK;
}

static moekit_status count_profiled_uses(const moekit_layer *layer, moekit_error *error) {
    const struct mk_cached_layer *cached_layer = layer->cached_layer;
    if (!cached_layer || !cached_layer->profiled) return MOEKIT_OK;
    MK_TRY(mk_cache_lock(cached_layer->cache, error));
    for (int64_t e = 0; e < layer->info.experts; e++)
        layer->offloaded->uses[e] = cached_layer->profiled->total.uses[e];
    mk_cache_unlock(cached_layer->cache);
    return MOEKIT_OK;
}

/* The last takes every layer. */
static const struct mk_backend *backend_for(const moekit_layer *layer) {
    static const struct mk_backend *const backends[] = {&mk_cuda_backend, &mk_portable_backend};
    int i = 0;
    while (i + 1 < MK_COUNT(backends) && !backends[i]->supports(layer)) i++;
    return backends[i];
}

moekit_status mk_adopt_layer(moekit_layer *layer, moekit_error *error) {
    if (layer->shard.parts)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a layer over MPI ranks cannot use a device");
    struct mk_device_layer *placed = layer->offloaded = malloc(sizeof *placed);
    if (!placed) return mk_fail_memory(error, "a layer");
    *placed = (struct mk_device_layer){mk_device_retain(layer->settings.device),
                                       PTHREAD_MUTEX_INITIALIZER,
                                       .on_device = calloc(layer->info.experts, 1),
                                       .uses = calloc(layer->info.experts, sizeof *placed->uses)};
    if (!placed->on_device || !placed->uses) return mk_fail_memory(error, "the list of experts");
    placed->backend = backend_for(layer);
    MK_TRY(count_profiled_uses(layer, error));
    if (!layer->settings.device_cache) return choose(layer, NULL, error);
    placed->split = true;
    return mk_member_create(layer, &placed->member, error);
}

void mk_release_layer(moekit_layer *layer) {
    struct mk_device_layer *placed = layer->offloaded;
    mk_member_free(placed->member);
    mk_buffer_free(placed->device, &placed->weights.buffer);
    moekit_device_close(placed->device);
    pthread_mutex_destroy(&placed->loading);
    free(placed->on_device);
    free(placed->uses);
    free(placed);
}

bool mk_made_way(const moekit_layer *layer, moekit_status status) {
    moekit_device_cache *cache = layer->settings.device_cache;
    return status == MOEKIT_ERR_MEMORY && cache && mk_device_cache_make_way(cache);
}

bool mk_device_holds(const moekit_layer *layer, int64_t expert) {
    const struct mk_device_layer *placed = layer->offloaded;
    return placed->member ? mk_member_holds(placed->member, expert) : placed->on_device[expert];
}

moekit_status mk_await_uploads(const moekit_layer *layer, moekit_error *error) {
    struct mk_member *member = layer->offloaded->member;
    return member ? mk_member_wait(member, error) : MOEKIT_OK;
}

moekit_status mk_upload_layer(const moekit_layer *layer, moekit_error *error) {
    struct mk_device_layer *placed = layer->offloaded;
    if (placed->loaded) return MOEKIT_OK;
    const moekit_routing *routing = &layer->routing;
    struct mk_upload upload = {
        &layer->store,
        placed->on_device,
        layer->info.experts,
        .first_loaded = mk_expert_matrices(layer),
        .tables = {[MK_CORRECTION_BIAS] = {routing->correction_bias, routing->experts * 4},
                   [MK_TOKEN_EXPERTS] = {routing->token_experts,
                                         routing->vocabulary * routing->top_k * 4},
                   [MK_ON_DEVICE] = {placed->on_device, routing->experts}},
        .threads = layer->settings.threads,
        .what = "a layer",
    };
    for (int place = 0; place < MK_NORM_PLACES; place++) {
        const struct mk_norm *norm = &layer->norms[place];
        upload.tables[MK_FIRST_GAIN + place].data = norm->decoded;
        upload.tables[MK_FIRST_GAIN + place].bytes = norm->gain_rows * norm->width * 4;
    }
    pthread_mutex_lock(&placed->loading);
    moekit_status status =
        placed->loaded ? MOEKIT_OK : placed->backend->pack(layer, &upload, error);
    if (mk_made_way(layer, status)) status = placed->backend->pack(layer, &upload, error);
    placed->loaded = status == MOEKIT_OK;
    pthread_mutex_unlock(&placed->loading);
    return status;
}

static moekit_status load_on_host(const void *context, struct mk_range range, moekit_error *error) {
    const moekit_layer *layer = context;
    for (int64_t i = range.begin; i < range.end; i++)
        if (!layer->offloaded->on_device[i / MK_PROJECTIONS])
            MK_TRY(mk_weights_load(&layer->store.weights[i], error));
    return MOEKIT_OK;
}

moekit_status mk_load_layer(const moekit_layer *layer, moekit_error *error) {
    MK_TRY(mk_upload_layer(layer, error));
    if (layer->cached_layer) return MOEKIT_OK;
    return mk_parallel_try(layer->settings.threads, layer->info.experts * MK_PROJECTIONS,
                           load_on_host, layer, error);
}

moekit_status moekit_device_place(moekit_layer *layer, const int64_t *uses, moekit_error *error) {
    MK_REQUIRE(layer, error);
    struct mk_device_layer *placed = layer->offloaded;
    if (!placed) return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer is not on a device");
    if (placed->member)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a device cache places its layers' experts itself");
    if (!placed->split) return MOEKIT_OK;
    MK_TRY(choose(layer, uses, error));
    placed->loaded = false;
    mk_buffer_free(placed->device, &placed->weights.buffer);
    for (int64_t i = 0; !layer->cached_layer && i < layer->info.experts * MK_PROJECTIONS; i++)
        if (placed->on_device[i / MK_PROJECTIONS]) mk_weights_unload(&layer->store.weights[i]);
    return mk_upload_layer(layer, error);
}
