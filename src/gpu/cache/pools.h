/* Dividing a device cache's budget among its pools, and taking their memory from the device. All
 * these functions need the cache's lock. */
#ifndef MK_GPU_CACHE_POOLS_H
#define MK_GPU_CACHE_POOLS_H

#include "gpu/cache/cache.h"

static inline struct mk_member *mk_first_member(const struct mk_pool *pool) {
    return (struct mk_member *)pool->slots.policy.layers.first;
}

static inline struct mk_member *mk_next_member(const struct mk_member *member) {
    return (struct mk_member *)member->slotted.usage.next;
}

/* Puts a layer in the pool for its size of expert, and marks the cache as stale. */
moekit_status mk_pools_add(moekit_device_cache *cache, struct mk_member *member, int64_t experts,
                           moekit_error *error);

/* The layer may have no call or upload running. Memory goes with the last layer that uses it. */
void mk_pools_remove(moekit_device_cache *cache, struct mk_member *member);

/* Waits for all calls and uploads to end, frees the pools' memory, and leaves the cache stale. */
void mk_pools_empty(moekit_device_cache *cache);

/* Makes the pools and the uploaders of a stale cache. After a failure it can be tried again. */
moekit_status mk_pools_prepare(moekit_device_cache *cache, mk_transfer_ended *ended,
                               moekit_error *error);

#endif
