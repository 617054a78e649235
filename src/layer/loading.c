/* Loading, prefetching and pinning a layer's experts, and asking which are in memory. */
#include "base/sized.h"
#include "cache/cached_layer.h"
#include "layer/layer.h"
#include "options/workspace.h"
#include <stdlib.h>

moekit_cache *moekit_layer_cache(const moekit_layer *layer) {
    return layer && layer->cached_layer ? layer->cached_layer->cache : NULL;
}

void moekit_layer_read_counters(const moekit_layer *layer, moekit_cache_counters *counters) {
    if (!layer || layer->cached_layer) {
        moekit_cache_count(moekit_layer_cache(layer), counters);
        return;
    }
    moekit_cache_counters own = {.budget = MOEKIT_UNLIMITED};
    for (int64_t i = 0; i < mk_expert_matrices(layer); i++) {
        struct mk_weights *weights = &layer->store.weights[i];
        int64_t bytes = mk_weights_place(weights, 1, NULL);
        own.expert_bytes += bytes;
        own.resident_bytes += mk_weights_ready(weights) ? bytes : 0;
        own.hits += weights->hits;
        own.misses += weights->misses;
        own.bytes_read += weights->bytes_read;
    }
    if (counters) MK_SIZED_FILL(moekit_cache_counters, counters, &own);
}

static bool packs(const moekit_layer *layer) {
    return layer->settings.precision != MOEKIT_PRECISION_REFERENCE;
}

moekit_status moekit_layer_load_experts(const moekit_layer *layer, moekit_experts_part part,
                                        moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_TRY(mk_check_range("part", part, 0, MOEKIT_SHARED_EXPERT, error));
    if (!packs(layer)) return MOEKIT_OK;
    if (layer->offloaded) return mk_layer_offload(layer)->load(layer, error);
    if (layer->remote && part != MOEKIT_SHARED_EXPERT)
        return mk_layer_remote(layer)->load(layer, part, error);
    return mk_load_held_experts(layer, part, error);
}

moekit_status mk_load_held_experts(const moekit_layer *layer, moekit_experts_part part,
                                   moekit_error *error) {
    int64_t shared = layer->info.experts; /* the shared expert's number */
    int64_t first = part == MOEKIT_SHARED_EXPERT ? shared : 0;
    int64_t end = part == MOEKIT_ROUTED_EXPERTS ? shared : shared + 1;
    if (layer->cached_layer) return mk_cached_layer_fill(layer->cached_layer, first, end, error);
    struct mk_store matrices = {mk_expert_weights(layer, first, MOEKIT_GATE),
                                .count = (end - first) * MK_PROJECTIONS};
    return mk_store_load(&matrices, NULL, matrices.count, layer->settings.threads, error);
}

moekit_status moekit_layer_load(const moekit_layer *layer, moekit_error *error) {
    return moekit_layer_load_experts(layer, MOEKIT_ALL_EXPERTS, error);
}

moekit_status moekit_layer_resident(const moekit_layer *layer, bool *resident,
                                    moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(resident, error);
    for (int64_t e = 0; e < layer->info.experts; e++) {
        resident[e] = mk_layer_holds(layer, e);
        for (int p = 0; p < MK_PROJECTIONS; p++)
            resident[e] &= mk_weights_ready(mk_expert_weights(layer, e, p));
        if (layer->offloaded) resident[e] = mk_layer_offload(layer)->holds(layer, e);
    }
    return layer->remote ? mk_layer_remote(layer)->resident(layer, resident, error) : MOEKIT_OK;
}

static moekit_status check_list(const moekit_layer *layer, const int32_t *ids, int64_t count,
                                moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_TRY(mk_check_range("the number of ids", count, 0, INT64_MAX, error));
    MK_REQUIRE_IF(count, ids, error);
    for (int64_t i = 0; i < count; i++)
        MK_TRY(mk_check_range("an expert id", ids[i], -1, layer->info.experts - 1, error));
    return MOEKIT_OK;
}

moekit_status moekit_layer_prefetch(const moekit_layer *layer, const int32_t *ids, int64_t count,
                                    moekit_error *error) {
    MK_TRY(check_list(layer, ids, count, error));
    if (!layer->cached_layer || !packs(layer) || layer->offloaded) return MOEKIT_OK;
    return mk_cached_layer_prefetch(layer->cached_layer, ids, count, error);
}

moekit_status moekit_layer_wait(const moekit_layer *layer, moekit_error *error) {
    MK_REQUIRE(layer, error);
    if (layer->offloaded) MK_TRY(mk_layer_offload(layer)->wait(layer, error));
    return layer->cached_layer ? mk_cached_layer_wait(layer->cached_layer, error) : MOEKIT_OK;
}

moekit_status moekit_layer_pin(const moekit_layer *layer, const int32_t *ids, int64_t count,
                               moekit_error *error) {
    MK_TRY(check_list(layer, ids, count, error));
    if (!packs(layer)) return MOEKIT_OK;
    if (layer->offloaded)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer on a device takes no pins: see moekit_device_place()");
    if (layer->cached_layer) return mk_cached_layer_pin(layer->cached_layer, ids, count, error);
    /* Without a cache nothing is evicted, so loading is enough. */
    for (int64_t i = 0; i < count; i++)
        for (int p = 0; ids[i] >= 0 && p < MK_PROJECTIONS; p++)
            MK_TRY(mk_weights_load(mk_expert_weights(layer, ids[i], p), error));
    return MOEKIT_OK;
}

moekit_status moekit_layer_unpin(const moekit_layer *layer, const int32_t *ids, int64_t count,
                                 moekit_error *error) {
    MK_TRY(check_list(layer, ids, count, error));
    return layer->cached_layer ? mk_cached_layer_unpin(layer->cached_layer, ids, count, error)
                               : MOEKIT_OK;
}
