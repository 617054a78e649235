/* Creating, resizing and freeing a device cache, and adding layers to it. */
#include "gpu/cache/cache.h"

#include "base/sized.h"
#include "gpu/cache/pools.h"
#include "os/process.h"
#include <stdlib.h>

static moekit_status check_memory(int64_t memory, bool fixed, moekit_error *error) {
    MK_TRY(mk_check_range("memory", memory, 0, MOEKIT_UNLIMITED, error));
    if (memory || !fixed) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "a fixed placement needs a size: an automatic one would not repeat");
}

moekit_status moekit_device_cache_create(moekit_device *device,
                                         const moekit_device_cache_options *options,
                                         moekit_device_cache **cache, moekit_error *error) {
    enum { FIXED_UPLOAD_TOKENS = 16 };
    MK_REQUIRE(cache, error);
    *cache = NULL;
    MK_REQUIRE(device, error);
    moekit_device_cache_options given = moekit_default_device_cache_options();
    if (options)
        MK_TRY(mk_sized_read(&given, sizeof given, options, "the device cache's options", error));
    MK_TRY(check_memory(given.memory, given.fixed, error));
    MK_TRY(mk_check_range("reserve", given.reserve, 0, INT64_MAX, error));
    MK_TRY(mk_check_range("upload_tokens", given.upload_tokens, 0, INT64_MAX, error));
    if (given.fixed && !given.upload_tokens) given.upload_tokens = FIXED_UPLOAD_TOKENS;
    moekit_device_cache *made = malloc(sizeof *made);
    if (!made) return mk_fail_memory(error, "a device cache");
    *made = (moekit_device_cache){.lock = PTHREAD_MUTEX_INITIALIZER,
                                  .changed = PTHREAD_COND_INITIALIZER,
                                  .process = mk_process_id(),
                                  .references = 1,
                                  .device = mk_device_retain(device),
                                  .options = given,
                                  .counters = {sizeof made->counters, .budget = given.memory}};
    *cache = made;
    return MOEKIT_OK;
}

moekit_status mk_device_cache_lock(moekit_device_cache *cache, moekit_error *error) {
    if (cache->process != mk_process_id())
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a device cache does not survive a fork: open the model in the child");
    pthread_mutex_lock(&cache->lock);
    return MOEKIT_OK;
}

void mk_device_cache_unlock(moekit_device_cache *cache) {
    pthread_cond_broadcast(&cache->changed);
    pthread_mutex_unlock(&cache->lock);
}

/* Releases the lock and one reference. The last reference frees the cache. */
static void release(moekit_device_cache *cache) {
    bool last = --cache->references == 0;
    mk_device_cache_unlock(cache);
    if (!last) return;
    moekit_device_close(cache->device);
    pthread_cond_destroy(&cache->changed);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

void moekit_device_cache_free(moekit_device_cache *cache) {
    if (cache && mk_device_cache_lock(cache, NULL) == MOEKIT_OK) release(cache);
}

moekit_status moekit_device_cache_resize(moekit_device_cache *cache, int64_t memory,
                                         moekit_error *error) {
    MK_REQUIRE(cache, error);
    MK_TRY(check_memory(memory, cache->options.fixed, error));
    MK_TRY(mk_device_cache_lock(cache, error));
    mk_pools_empty(cache);
    cache->options.memory = cache->counters.budget = memory;
    mk_device_cache_unlock(cache);
    return MOEKIT_OK;
}

static moekit_device_cache_counters count(const moekit_device_cache *cache) {
    moekit_device_cache_counters now = cache->counters;
    for (struct mk_pool *pool = cache->pools.first; pool; pool = pool->next) {
        now.reserved_bytes += pool->slots.count * pool->slot_bytes;
        now.evictions += pool->slots.evictions;
        for (struct mk_member *member = mk_first_member(pool); member;
             member = mk_next_member(member))
            now.resident_bytes += member->slotted.resident * pool->slot_bytes;
    }
    return now;
}

void moekit_device_cache_count(moekit_device_cache *cache, moekit_device_cache_counters *counters) {
    if (!cache || !counters || mk_device_cache_lock(cache, NULL) != MOEKIT_OK) return;
    moekit_device_cache_counters now = count(cache);
    mk_device_cache_unlock(cache);
    MK_SIZED_FILL(moekit_device_cache_counters, counters, &now);
}

bool mk_device_cache_make_way(moekit_device_cache *cache) {
    if (cache->options.fixed || mk_device_cache_lock(cache, NULL) != MOEKIT_OK) return false;
    bool helps = count(cache).reserved_bytes > 0;
    if (helps) mk_pools_empty(cache);
    cache->counters.shrinks += helps;
    mk_device_cache_unlock(cache);
    return helps;
}

/* Starts the policy from the uses that a profile has recorded, if there are any. */
static void seed(struct mk_member *member, const moekit_layer *layer) {
    const _Atomic int64_t *uses = layer->offloaded->uses;
    struct mk_usage *usage = &member->slotted.usage;
    double picks = 0;
    for (int64_t e = 0; e < usage->experts; e++) picks += (double)uses[e];
    member->profiled = picks > 0;
    double tokens = picks / (double)layer->info.top_k;
    for (int64_t e = 0; member->profiled && e < usage->experts; e++)
        mk_usage_seed(usage, e, (float)((double)uses[e] / tokens));
}

moekit_status mk_member_create(const moekit_layer *layer, struct mk_member **member,
                               moekit_error *error) {
    moekit_device_cache *cache = layer->settings.device_cache;
    if (cache->device != layer->settings.device)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the device cache is not on the layer's device");
    struct mk_member *made = malloc(sizeof *made);
    if (!made) return mk_fail_memory(error, "a layer's place in the device's cache");
    *made =
        (struct mk_member){.cache = cache, .sizes = layer->offloaded->backend->slot_sizes(layer)};
    moekit_status status = mk_device_cache_lock(cache, error);
    if (status == MOEKIT_OK) {
        status = mk_pools_add(cache, made, mk_stored_experts(layer), error);
        if (status == MOEKIT_OK) seed(made, layer);
        cache->references += status == MOEKIT_OK;
        mk_device_cache_unlock(cache);
    }
    if (status == MOEKIT_OK) *member = made;
    else free(made);
    return status;
}

void mk_member_free(struct mk_member *member) {
    if (!member || mk_device_cache_lock(member->cache, NULL) != MOEKIT_OK) return;
    moekit_device_cache *cache = member->cache;
    while (member->uploads) mk_device_cache_await_change(cache);
    mk_pools_remove(cache, member);
    free(member);
    release(cache);
}

moekit_status mk_member_wait(struct mk_member *member, moekit_error *error) {
    MK_TRY(mk_device_cache_lock(member->cache, error));
    while (member->uploads) mk_device_cache_await_change(member->cache);
    mk_device_cache_unlock(member->cache);
    return MOEKIT_OK;
}

bool mk_member_holds(struct mk_member *member, int64_t expert) {
    if (mk_device_cache_lock(member->cache, NULL) != MOEKIT_OK) return false;
    bool holds = expert < member->slotted.usage.experts && mk_slots_has(&member->slotted, expert);
    pthread_mutex_unlock(&member->cache->lock);
    return holds;
}
