#include "cache/lease.h"

#include "cache/entry.h"
#include "os/clock.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

enum { MISSED = 1, ARRIVED = 2 };

void mk_lease_take(struct mk_lease *lease, int64_t experts, struct mk_arena *arena) {
    lease->demands = MK_TAKE(arena, struct mk_demand, experts + 1);
    lease->arrivals = MK_TAKE(arena, int32_t, experts + 1);
    lease->marks = MK_TAKE(arena, uint8_t, experts + 1);
    lease->missing = MK_TAKE(arena, int32_t, (experts + 1) * MK_PROJECTIONS);
}

static struct mk_entry *entry_at(const struct mk_lease *lease, int64_t position) {
    return &lease->cached_layer->entries[lease->demands[position].expert];
}

static void begin(struct mk_lease *lease, int64_t tokens) {
    struct mk_cached_layer *cached_layer = lease->cached_layer;
    lease->ready = lease->released = lease->held = 0;
    memset(lease->marks, 0, lease->count);
    if (tokens) {
        mk_policy_observe(&cached_layer->cache->policy, &cached_layer->usage, lease->demands,
                          lease->count, tokens);
        mk_profile_observe(cached_layer->profiled, lease->demands, lease->count, tokens);
    }
    for (int64_t i = 0; i < lease->count; i++) entry_at(lease, i)->wants++;
    for (int64_t e = 0; e < cached_layer->usage.experts; e++) {
        struct mk_entry *entry = &cached_layer->entries[e];
        if (!entry->wants && !entry->prefetched) continue;
        mk_entry_cancel_if_unneeded(entry); /* a prefetch may have turned out wrong */
        entry->prefetched = false;
        mk_entry_settle(entry);
    }
}

static void release_before(struct mk_lease *lease, int64_t end) {
    for (; lease->released < end; lease->released++) {
        struct mk_entry *entry = entry_at(lease, lease->released);
        entry->holds -= lease->released < lease->held;
        entry->wants--;
        mk_entry_settle(entry);
    }
}

static void hold_more(struct mk_lease *lease) {
    moekit_cache *cache = lease->cached_layer->cache;
    int64_t allowed = mk_read_ahead(cache->counters.budget, lease->cached_layer->largest);
    for (int64_t i = lease->released; i < lease->held; i++) allowed -= lease->marks[i] & MISSED;
    for (; lease->held < lease->count; lease->held++) {
        struct mk_entry *entry = entry_at(lease, lease->held);
        bool missed = entry->residence == MK_ABSENT;
        if (missed && allowed-- <= 0) return;
        /* An expert that a running call still needs is evicted only for this lease's next two: one
         * to compute with, and one to read meanwhile. */
        mk_entry_fetch(entry, &cache->urgent,
                       lease->held - lease->released < 2 ? MK_NEEDED : MK_PREFETCHED);
        if (entry->residence == MK_ABSENT) return;
        lease->marks[lease->held] = missed ? MISSED : 0;
        cache->counters.misses += missed;
        cache->counters.hits += !missed;
        entry->holds++;
        mk_entry_settle(entry);
    }
}

static moekit_status collect_arrivals(struct mk_lease *lease, moekit_error *error) {
    hold_more(lease);
    lease->arrival_count = 0;
    for (int64_t i = lease->released; i < lease->held; i++) {
        const struct mk_entry *entry = entry_at(lease, i);
        MK_TRY(mk_entry_status(entry, error));
        if (entry->residence != MK_RESIDENT || lease->marks[i] & ARRIVED) continue;
        lease->marks[i] |= ARRIVED;
        lease->arrivals[lease->arrival_count++] = (int32_t)i;
    }
    while (lease->ready < lease->held && lease->marks[lease->ready] & ARRIVED) lease->ready++;
    return MOEKIT_OK;
}

static void await_loads(const struct mk_lease *lease) {
    for (int64_t i = lease->released; i < lease->held; i++) mk_entry_await(entry_at(lease, i));
}

static moekit_status await_arrivals(void *context, moekit_error *error) {
    struct mk_lease *lease = context;
    moekit_cache *cache = lease->cached_layer->cache;
    double start = mk_seconds_now();
    pthread_mutex_lock(&cache->lock);
    moekit_status status;
    while ((status = collect_arrivals(lease, error)) == MOEKIT_OK && !lease->arrival_count)
        pthread_cond_wait(&cache->changed, &cache->lock);
    cache->counters.seconds_waited += mk_seconds_now() - start;
    pthread_mutex_unlock(&cache->lock);
    return status;
}

static moekit_status load_all_at_once(struct mk_lease *lease, moekit_error *error) {
    int64_t missing = 0;
    for (int32_t i = 0; i < lease->count; i++) {
        lease->arrivals[i] = i;
        int64_t before = missing;
        for (int32_t p = 0; p < MK_PROJECTIONS; p++) {
            int32_t matrix = lease->demands[i].expert * MK_PROJECTIONS + p;
            if (!mk_weights_ready(&lease->store->weights[matrix]))
                lease->missing[missing++] = matrix;
        }
        struct mk_weights *first =
            &lease->store->weights[lease->demands[i].expert * MK_PROJECTIONS];
        atomic_fetch_add_explicit(missing > before ? &first->misses : &first->hits, 1,
                                  memory_order_relaxed);
    }
    lease->released = 0;
    lease->arrival_count = lease->ready = lease->count;
    return mk_store_load(lease->store, lease->missing, missing, lease->threads, error);
}

moekit_status mk_lease_run(struct mk_lease *lease, int64_t tokens, mk_lease_callback *callback,
                           const void *context, moekit_error *error) {
    if (!lease->cached_layer || !lease->count) {
        MK_TRY(load_all_at_once(lease, error));
        return callback(lease, context, error);
    }
    moekit_cache *cache = lease->cached_layer->cache;
    MK_TRY(mk_cache_lock(cache, error));
    begin(lease, tokens);
    moekit_status status = MOEKIT_OK;
    while (status == MOEKIT_OK && lease->ready < lease->count) {
        release_before(lease, lease->ready);
        status = collect_arrivals(lease, error);
        mk_cache_unlock(cache);
        if (status == MOEKIT_OK) status = mk_check_interrupt(error);
        /* Inside a region the workers go to sleep, and leave their cores to the readers. */
        if (status == MOEKIT_OK && !lease->arrival_count)
            status = mk_parallel_region(lease->threads, await_arrivals, lease, error);
        if (status == MOEKIT_OK) status = callback(lease, context, error);
        pthread_mutex_lock(&cache->lock);
    }
    /* After a failure some loads may still run. The next call must not inherit their errors. */
    await_loads(lease);
    release_before(lease, lease->count);
    mk_cache_unlock(cache);
    return status;
}
