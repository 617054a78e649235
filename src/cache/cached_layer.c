#include "cache/cached_layer.h"

#include "cache/entry.h"
#include "cache/readers.h"
#include "os/process.h"
#include "os/system.h"
#include "threads/interrupt.h"
#include <stdlib.h>

static void count_expert_bytes(moekit_cache *cache, int64_t more) {
    cache->counters.expert_bytes += more;
    cache->streaming = cache->counters.expert_bytes > cache->counters.budget;
}

static struct mk_layer_shape make_entries(struct mk_cached_layer *cached_layer,
                                          struct mk_weights *weights, int64_t experts) {
    struct mk_layer_shape shape = {.index = cached_layer->index, .experts = experts};
    for (int64_t e = 0; e <= experts; e++, weights += MK_PROJECTIONS) {
        int64_t bytes = mk_round_up(mk_weights_place(weights, MK_PROJECTIONS, NULL), MK_DISK_BLOCK);
        cached_layer->entries[e] =
            (struct mk_entry){.cached_layer = cached_layer, .weights = weights, .bytes = bytes};
        cached_layer->largest = mk_max(cached_layer->largest, bytes);
        int64_t stored = 0;
        for (int i = 0; i < MK_PROJECTIONS; i++) stored += mk_source_bytes(&weights[i].source);
        shape.bytes[e == experts] = mk_max(shape.bytes[e == experts], bytes);
        shape.file_bytes[e == experts] = mk_max(shape.file_bytes[e == experts], stored);
    }
    return shape;
}

/* Where the layer's first matrix is stored, which tells layers apart across models. */
static struct mk_layer_origin origin_of(const struct mk_weights *weights, int64_t experts) {
    for (int64_t i = 0; i < (experts + 1) * MK_PROJECTIONS; i++) {
        const struct mk_source *source = &weights[i].source;
        const struct mk_place *place = &source->places[MK_WEIGHTS];
        if (!mk_source_exists(source)) continue;
        if (!place->file)
            return (struct mk_layer_origin){.position = (uintptr_t)source->matrix.weights.data};
        return (struct mk_layer_origin){place->file->id.device, place->file->id.number,
                                        place->offset};
    }
    return (struct mk_layer_origin){0};
}

/* Gives the policy the profile's frequencies, and starts reading the most used experts. */
static void warm(struct mk_cached_layer *cached_layer) {
    moekit_cache *cache = cached_layer->cache;
    for (int64_t e = 0; cached_layer->profiled && e < cached_layer->usage.experts; e++) {
        struct mk_entry *entry = &cached_layer->entries[e];
        if (cached_layer->profiled->total.tokens > 0)
            mk_usage_seed(&cached_layer->usage, e, mk_profile_frequency(cached_layer->profiled, e));
        if (!entry->bytes || !cached_layer->profiled->warm[e]) continue;
        mk_entry_fetch(entry, &cache->background, MK_UNEVICTABLE);
        cache->counters.prefetches += entry->residence == MK_LOADING;
        mk_entry_settle(entry);
    }
}

static moekit_status admit(struct mk_cached_layer *cached_layer, const struct mk_layer_shape *shape,
                           moekit_error *error) {
    moekit_cache *cache = cached_layer->cache;
    int64_t least = cache->counters.pinned_bytes + cached_layer->largest;
    if (cache->counters.budget < least)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "a memory budget of %" PRId64 " bytes is too small: the least that holds an "
                       "expert is %" PRId64 "K",
                       cache->counters.budget, least >> 10);
    if (cache->profile.path)
        MK_TRY(mk_profile_find(&cache->profile, shape, &cached_layer->profiled, error));
    MK_TRY(mk_readers_start(cache, error));
    MK_TRY(mk_policy_add(&cache->policy, &cached_layer->usage, shape->experts + 1, error));
    cache->references++;
    for (int64_t e = 0; e <= shape->experts; e++)
        count_expert_bytes(cache, cached_layer->entries[e].bytes);
    warm(cached_layer);
    return MOEKIT_OK;
}

moekit_status mk_cached_layer_create(moekit_cache *cache, struct mk_weights *weights,
                                     int64_t experts, int64_t index,
                                     struct mk_cached_layer **cached_layer, moekit_error *error) {
    struct mk_cached_layer *made = calloc(1, sizeof *made + (experts + 1) * sizeof *made->entries);
    if (!made) return mk_fail_memory(error, "a layer's place in the cache");
    made->cache = cache;
    made->index = index;
    /* Under `ulimit -v`, scratch memory gets only a part of what the budget will leave. */
    made->most_scratch = mk_max(0, mk_address_space_left() - cache->counters.budget) / 4;
    struct mk_layer_shape shape = make_entries(made, weights, experts);
    moekit_status status = mk_cache_lock(cache, error);
    if (status == MOEKIT_OK) {
        status = admit(made, &shape, error);
        mk_cache_unlock(cache);
    }
    if (status != MOEKIT_OK) {
        free(made);
        return status;
    }
    made->number_in_trace = mk_trace_layer(&cache->trace, &shape, origin_of(weights, experts));
    *cached_layer = made;
    return MOEKIT_OK;
}

static void set_pinned(struct mk_entry *entry, bool pinned) {
    entry->cached_layer->cache->counters.pinned_bytes += (pinned - entry->pinned) * entry->bytes;
    entry->pinned = pinned;
    mk_entry_settle(entry);
}

void mk_cached_layer_free(struct mk_cached_layer *cached_layer) {
    if (!cached_layer || mk_cache_lock(cached_layer->cache, NULL) != MOEKIT_OK) return;
    moekit_cache *cache = cached_layer->cache;
    struct mk_entry *end = cached_layer->entries + cached_layer->usage.experts;
    for (struct mk_entry *entry = cached_layer->entries; entry < end; entry++)
        if (entry->queue) mk_entry_dequeue(entry);
    for (struct mk_entry *entry = cached_layer->entries; entry < end; entry++) {
        mk_entry_await(entry);
        set_pinned(entry, false);
        mk_entry_drop(entry);
        count_expert_bytes(cache, -entry->bytes);
    }
    mk_policy_remove(&cache->policy, &cached_layer->usage);
    free(cached_layer);
    mk_cache_release(cache);
}

void mk_cached_layer_trace(const struct mk_cached_layer *cached_layer, struct mk_trace_call call) {
    call.layer = cached_layer->number_in_trace;
    moekit_cache *cache = cached_layer->cache;
    if (cache->trace.spool && cache->process == mk_process_id())
        mk_trace_call(&cache->trace, &call);
}

/* Waits until an entry that the caller holds has loaded, and releases the hold. Returns `status` if
 * that is a failure already, and otherwise the entry's own. */
static moekit_status await_and_release(struct mk_entry *entry, moekit_status status,
                                       moekit_error *error) {
    mk_entry_await(entry);
    if (status == MOEKIT_OK) status = mk_entry_status(entry, error);
    entry->holds--;
    mk_entry_settle(entry);
    return status;
}

moekit_status mk_cached_layer_fill(struct mk_cached_layer *cached_layer, int64_t first, int64_t end,
                                   moekit_error *error) {
    moekit_cache *cache = cached_layer->cache;
    MK_TRY(mk_cache_lock(cache, error));
    /* The shared expert is the last entry. It is read first, since every token needs it. */
    for (int64_t e = end - 1; e >= first; e--) {
        struct mk_entry *entry = &cached_layer->entries[e];
        entry->holds++;
        if (entry->bytes) mk_entry_fetch(entry, &cache->background, MK_UNEVICTABLE);
        mk_entry_settle(entry);
    }
    moekit_status status = MOEKIT_OK;
    int64_t next = end - 1;
    while (status == MOEKIT_OK && next >= first) {
        mk_cache_unlock(cache);
        status = mk_check_interrupt(error);
        pthread_mutex_lock(&cache->lock);
        if (status == MOEKIT_OK)
            status = await_and_release(&cached_layer->entries[next--], status, error);
    }
    /* After a failure, no read that this call started goes on in the background. */
    for (int64_t e = next; e >= first; e--) {
        struct mk_entry *entry = &cached_layer->entries[e];
        entry->holds--;
        mk_entry_cancel_if_unneeded(entry);
        mk_entry_settle(entry);
    }
    for (int64_t e = next; e >= first; e--) mk_entry_await(&cached_layer->entries[e]);
    mk_cache_unlock(cache);
    return status;
}

moekit_status mk_cached_layer_wait(struct mk_cached_layer *cached_layer, moekit_error *error) {
    MK_TRY(mk_cache_lock(cached_layer->cache, error));
    for (int64_t e = 0; e < cached_layer->usage.experts; e++)
        mk_entry_await(&cached_layer->entries[e]);
    mk_cache_unlock(cached_layer->cache);
    return MOEKIT_OK;
}

/* False for an id of -1, and for an expert that another MPI rank holds. */
static bool is_local(const struct mk_cached_layer *cached_layer, int32_t id) {
    return id >= 0 && cached_layer->entries[id].bytes;
}

moekit_status mk_cached_layer_prefetch(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                       int64_t count, moekit_error *error) {
    moekit_cache *cache = cached_layer->cache;
    MK_TRY(mk_cache_lock(cache, error));
    /* The resident ones are marked first, so that reading one expert of the list evicts no other.
     */
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] < 0) continue;
        struct mk_entry *entry = &cached_layer->entries[ids[i]];
        entry->prefetched = entry->residence != MK_ABSENT;
        mk_entry_settle(entry);
    }
    for (int64_t i = 0; i < count; i++) {
        if (!is_local(cached_layer, ids[i]) || cached_layer->entries[ids[i]].residence != MK_ABSENT)
            continue;
        struct mk_entry *entry = &cached_layer->entries[ids[i]];
        mk_entry_fetch(entry, &cache->background, MK_IDLE);
        entry->prefetched = entry->residence == MK_LOADING;
        cache->counters.prefetches += entry->prefetched;
        mk_entry_settle(entry);
    }
    mk_cache_unlock(cache);
    return MOEKIT_OK;
}

static moekit_status check_room_to_pin(const moekit_cache *cache, moekit_error *error) {
    int64_t largest = 0;
    for (struct mk_usage *usage = cache->policy.layers.first; usage; usage = usage->next)
        largest = mk_max(largest, ((struct mk_cached_layer *)usage)->largest);
    int64_t needed = mk_min(cache->counters.pinned_bytes + largest, cache->counters.expert_bytes);
    if (needed <= cache->counters.budget) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_LIMIT,
                   "these pins and room to read one more expert need %" PRId64
                   " bytes, but the memory budget is %" PRId64,
                   needed, cache->counters.budget);
}

/* Waiting for room here cannot deadlock: check_room_to_pin() has shown that all pinned experts and
 * one more fit the budget. */
static moekit_status load_pinned(struct mk_entry **entries, int64_t count, moekit_error *error) {
    for (int64_t i = 0; i < count; i++) {
        mk_entry_fetch(entries[i], &entries[i]->cached_layer->cache->urgent, MK_PREFETCHED);
        mk_entry_settle(entries[i]);
    }
    moekit_status status = MOEKIT_OK;
    for (int64_t i = 0; i < count; i++) {
        moekit_cache *cache = entries[i]->cached_layer->cache;
        entries[i]->holds++;
        while (status == MOEKIT_OK && entries[i]->residence == MK_ABSENT) {
            mk_entry_fetch(entries[i], &cache->urgent, MK_NEEDED);
            if (entries[i]->residence == MK_ABSENT)
                pthread_cond_wait(&cache->changed, &cache->lock);
        }
        status = await_and_release(entries[i], status, error);
    }
    return status;
}

moekit_status mk_cached_layer_pin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                  int64_t count, moekit_error *error) {
    struct mk_entry **added = calloc(cached_layer->usage.experts, sizeof(struct mk_entry *));
    moekit_status status =
        added ? mk_cache_lock(cached_layer->cache, error) : mk_fail_memory(error, "a list of pins");
    if (status == MOEKIT_OK) {
        int64_t added_count = 0;
        for (int64_t i = 0; i < count; i++) {
            if (!is_local(cached_layer, ids[i]) || cached_layer->entries[ids[i]].pinned) continue;
            added[added_count] = &cached_layer->entries[ids[i]];
            set_pinned(added[added_count++], true);
        }
        status = check_room_to_pin(cached_layer->cache, error);
        if (status == MOEKIT_OK) status = load_pinned(added, added_count, error);
        for (int64_t i = 0; status != MOEKIT_OK && i < added_count; i++)
            set_pinned(added[i], false);
        mk_cache_unlock(cached_layer->cache);
    }
    free(added);
    return status;
}

moekit_status mk_cached_layer_unpin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                    int64_t count, moekit_error *error) {
    MK_TRY(mk_cache_lock(cached_layer->cache, error));
    for (int64_t i = 0; i < count; i++)
        if (ids[i] >= 0) set_pinned(&cached_layer->entries[ids[i]], false);
    mk_cache_unlock(cached_layer->cache);
    return MOEKIT_OK;
}
