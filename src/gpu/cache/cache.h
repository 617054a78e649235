/* A device cache's state, and the layers that belong to it. One lock guards all of it. Experts are
 * uploaded and multiplied without the lock. */
#ifndef MK_GPU_CACHE_CACHE_H
#define MK_GPU_CACHE_CACHE_H

#include "cache/slots.h"
#include "cache/split.h"
#include "gpu/cache/uploaders.h"
#include <moekit/device_cache.h>

enum { MK_MOST_BACKGROUND_UPLOADS = 16 };

/* The slots for the layers whose experts have one size. Most models need one or two pools. A
 * layer's kernels can address only one buffer, so it holds their tables as well as the slots. */
struct mk_pool {
    struct mk_slots slots;
    int64_t slot_bytes;
    struct mk_buffer buffer;
    struct mk_rates rates;
    MK_LIST_LINKS(mk_pool);
};

/* A layer's part of a device cache. */
struct mk_member {
    struct mk_slot_layer slotted; /* must be first: a pool's usages are cast back to this struct */
    moekit_device_cache *cache;
    struct mk_pool *pool;
    struct mk_slot_sizes sizes;
    struct mk_slot_view view; /* absent while its pool has no slots */
    int uploads;              /* that have been queued and have not ended */
    bool profiled;            /* a profile has said which experts it uses most */
    bool unfilled;            /* its next call must first upload its share of the slots */
};

struct moekit_device_cache {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* signalled when a call or an upload has ended */
    int process;            /* which created it */
    int64_t references;     /* the caller's, and one for each member */
    moekit_device *device;
    moekit_device_cache_options options;
    moekit_device_cache_counters counters; /* without what the pools know */

    struct {
        MK_LIST(mk_pool);
    } pools;
    struct mk_uploaders *uploaders;
    bool stale; /* the pools must be made again, and no call may begin until they are */
    int calls, uploads;
    /* The layer whose call has the bus to itself. Nothing is admitted to that layer meanwhile,
     * because an expert's entry in its table can name only one slot. */
    const struct mk_member *streaming;
    struct mk_transfer background[MK_MOST_BACKGROUND_UPLOADS];
};

static inline void mk_device_cache_await_change(moekit_device_cache *cache) {
    pthread_cond_wait(&cache->changed, &cache->lock);
}

/* Takes the lock. Fails in a forked child, which has no uploaders. */
moekit_status mk_device_cache_lock(moekit_device_cache *cache, moekit_error *error);

/* Wakes the threads that wait, and releases the lock. */
void mk_device_cache_unlock(moekit_device_cache *cache);

/* Adds a layer that has a back end to its settings' cache. */
moekit_status mk_member_create(const moekit_layer *layer, struct mk_member **member,
                               moekit_error *error);
void mk_member_free(struct mk_member *member);

/* Waits for its uploads in the background. */
moekit_status mk_member_wait(struct mk_member *member, moekit_error *error);

bool mk_member_holds(struct mk_member *member, int64_t expert);

/* Gives the cache's memory back after something else found none. Returns false if that cannot help.
 * The next call makes a cache that fits in what is left. */
bool mk_device_cache_make_way(moekit_device_cache *cache);

#endif
