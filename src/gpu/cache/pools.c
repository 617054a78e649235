#include "gpu/cache/pools.h"

#include "base/numbers.h"
#include "cache/budget.h"
#include <stdlib.h>

/* In bytes a second, until they have been measured: PCIe 3, a modest card and a desktop's RAM. */
static const double first_speeds[MK_WORKERS] = {
    [MK_BUS] = 12e9, [MK_DEVICE] = 400e9, [MK_CPU] = 40e9};

static void free_if_unused(moekit_device_cache *cache, struct mk_pool *pool) {
    if (pool->slots.policy.layer_count) return;
    cache->counters.evictions += pool->slots.evictions;
    mk_slots_reset(&pool->slots, 0, NULL);
    mk_buffer_free(cache->device, &pool->buffer);
    MK_LIST_REMOVE(&cache->pools, pool);
    free(pool);
}

static void stop_uploaders(moekit_device_cache *cache) {
    mk_uploaders_stop(cache->uploaders);
    cache->uploaders = NULL;
}

moekit_status mk_pools_add(moekit_device_cache *cache, struct mk_member *member, int64_t experts,
                           moekit_error *error) {
    int64_t bytes = member->sizes.slot;
    struct mk_pool *pool = cache->pools.first;
    while (pool && pool->slot_bytes != bytes) pool = pool->next;
    if (!pool) {
        pool = malloc(sizeof *pool);
        if (!pool) return mk_fail_memory(error, "a pool of the device's cache");
        *pool = (struct mk_pool){.slot_bytes = bytes, .rates = mk_rates_for(bytes, first_speeds)};
        MK_LIST_PREPEND(&cache->pools, pool);
    }
    moekit_status status = mk_slots_add(&pool->slots, &member->slotted, experts, error);
    if (status != MOEKIT_OK) {
        free_if_unused(cache, pool);
        return status;
    }
    member->pool = pool;
    cache->counters.expert_bytes += experts * bytes;
    cache->stale = true;
    return MOEKIT_OK;
}

void mk_pools_remove(moekit_device_cache *cache, struct mk_member *member) {
    cache->counters.expert_bytes -= member->slotted.usage.experts * member->sizes.slot;
    mk_slots_remove(&member->pool->slots, &member->slotted);
    free_if_unused(cache, member->pool);
    if (!cache->pools.first) stop_uploaders(cache);
}

static void free_memory(moekit_device_cache *cache) {
    for (struct mk_pool *pool = cache->pools.first; pool; pool = pool->next) {
        mk_slots_reset(&pool->slots, 0, NULL);
        mk_buffer_free(cache->device, &pool->buffer);
        for (struct mk_member *m = mk_first_member(pool); m; m = mk_next_member(m)) {
            m->view = (struct mk_slot_view){0};
            m->unfilled = false;
        }
    }
}

static bool is_busy(const moekit_device_cache *cache) { return cache->calls || cache->uploads; }

void mk_pools_empty(moekit_device_cache *cache) {
    /* Another thread may make the pools again while this one waits. */
    for (cache->stale = true; is_busy(cache); cache->stale = true)
        mk_device_cache_await_change(cache);
    free_memory(cache);
    stop_uploaders(cache);
}

/* Cuts the tables and then the slots, and returns the bytes of the tables. */
static int64_t lay_out(struct mk_pool *pool, int64_t count, struct mk_cutter *cutter) {
    for (struct mk_member *m = mk_first_member(pool); m; m = mk_next_member(m))
        m->view.table = mk_cut(cutter, m->sizes.table);
    int64_t table_bytes = cutter->used;
    moekit_device_array slots = mk_cut(cutter, count * pool->slot_bytes);
    for (struct mk_member *m = mk_first_member(pool); m; m = mk_next_member(m))
        m->view = (struct mk_slot_view){m->view.table, slots, pool->slot_bytes};
    return table_bytes;
}

static moekit_status make_pool(moekit_device_cache *cache, struct mk_pool *pool, int64_t count,
                               moekit_error *error) {
    struct mk_cutter cutter = {0};
    int64_t table_bytes = lay_out(pool, count, &cutter);
    MK_TRY(mk_buffer_create(cache->device, &pool->buffer, cutter.used, "the expert cache", error));
    lay_out(pool, count, &(struct mk_cutter){.whole = pool->buffer.array});
    void *zeros = calloc(mk_max(1, table_bytes), 1);
    moekit_status status = zeros ? moekit_device_upload(cache->device, NULL, pool->buffer.array,
                                                        zeros, table_bytes, error)
                                 : mk_fail_memory(error, "the tables of the device's cache");
    free(zeros);
    MK_TRY(status);
    MK_TRY(mk_slots_reset(&pool->slots, count, error));
    for (struct mk_member *m = mk_first_member(pool); m; m = mk_next_member(m))
        m->unfilled = cache->options.fixed || m->profiled || count == pool->slots.experts;
    return MOEKIT_OK;
}

static moekit_status start_uploaders(moekit_device_cache *cache, mk_transfer_ended *ended,
                                     moekit_error *error) {
    struct mk_slot_sizes most = {0};
    for (struct mk_pool *pool = cache->pools.first; pool; pool = pool->next)
        for (struct mk_member *m = mk_first_member(pool); m; m = mk_next_member(m)) {
            most.block = mk_max(most.block, m->sizes.block);
            most.staging = mk_max(most.staging, m->sizes.staging);
        }
    return mk_uploaders_start(cache->device, most, ended, &cache->uploaders, error);
}

static moekit_status make_pools(moekit_device_cache *cache, int64_t budget,
                                mk_transfer_ended *ended, moekit_error *error) {
    int64_t wanted = cache->counters.expert_bytes;
    for (struct mk_pool *pool = cache->pools.first; pool; pool = pool->next) {
        int64_t count = mk_slots_divide(&pool->slots, pool->slot_bytes, &budget, &wanted);
        if (!count) continue;
        if (!cache->uploaders) MK_TRY(start_uploaders(cache, ended, error));
        MK_TRY(make_pool(cache, pool, count, error));
    }
    return MOEKIT_OK;
}

moekit_status mk_pools_prepare(moekit_device_cache *cache, mk_transfer_ended *ended,
                               moekit_error *error) {
    while (cache->stale && is_busy(cache)) mk_device_cache_await_change(cache);
    if (!cache->stale) return MOEKIT_OK;
    mk_pools_empty(cache);
    if (!cache->options.memory) {
        int64_t left = 0;
        MK_TRY(mk_device_free_memory(cache->device, &left, error));
        cache->counters.budget = mk_budget_within(left, cache->options.reserve);
    }
    /* A device that is short of memory gets a smaller cache, and in the end none at all. */
    int64_t budget = mk_min(cache->counters.budget, cache->counters.expert_bytes);
    moekit_status status = make_pools(cache, budget, ended, error);
    bool may_shrink = !cache->options.fixed;
    cache->counters.shrinks += may_shrink && status == MOEKIT_ERR_MEMORY;
    while (may_shrink && status == MOEKIT_ERR_MEMORY) {
        free_memory(cache);
        budget = budget / 8 * 7;
        status = make_pools(cache, budget, ended, error);
    }
    if (status == MOEKIT_OK) cache->stale = false;
    else mk_pools_empty(cache);
    return status;
}
