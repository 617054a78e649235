/* The expert cache's state. One lock guards all of it, but buffers are mapped, filled and unmapped
 * without the lock. */
#ifndef MK_CACHE_CACHE_H
#define MK_CACHE_CACHE_H

#include "cache/policy.h"
#include "cache/profile.h"
#include "cache/trace.h"
#include "store/store.h"
#include <moekit/cache.h>

enum mk_residence { MK_ABSENT, MK_LOADING, MK_RESIDENT, MK_FAILED };

struct mk_queue {
    MK_LIST(mk_entry);
};

/* One expert in the cache. */
struct mk_entry {
    struct mk_cached_layer *cached_layer;
    struct mk_weights *weights; /* [MK_PROJECTIONS] */
    int64_t bytes;              /* when packed; 0 if the layer or its shard has no such expert */
    struct mk_pages buffer;     /* may have another size, until a reader has mapped it */
    enum mk_residence residence;
    int holds; /* running calls that use it now; it cannot be evicted while there are any */
    int wants; /* running calls that use it now or will do so */
    bool pinned, prefetched;

    /* The rest is valid while it is loading. */
    struct mk_queue *queue; /* NULL once readers have taken all its matrices */
    MK_LIST_LINKS(mk_entry);
    int next_matrix; /* the first that no reader has taken */
    int reading;     /* readers at work on it */
    bool failed;
};

/* A layer's part of a cache. */
struct mk_cached_layer {
    struct mk_usage usage; /* must be first: the policy's victim is cast back to this struct */
    moekit_cache *cache;
    int64_t index; /* in its model */
    int64_t number_in_trace;
    int64_t largest;                   /* bytes of its largest entry */
    int64_t most_scratch;              /* bytes that a streaming call may take for a chunk */
    struct mk_profile_layer *profiled; /* NULL without a profile */
    moekit_error failure;              /* of the last load that failed */
    struct mk_entry entries[];         /* the routed experts, then the shared one */
};

struct moekit_cache {
    pthread_mutex_t lock;
    pthread_cond_t work;    /* signalled when a queue has work for the readers */
    pthread_cond_t changed; /* signalled when a load has ended, or an expert can be evicted */
    int process;            /* which created it */
    int64_t references;     /* the caller's, and one for each cached layer */
    moekit_cache_counters counters;
    atomic_bool streaming; /* whether its experts do not all fit */
    struct mk_policy policy;

    struct mk_queue urgent, background; /* experts that calls wait for, and prefetched ones */
    struct mk_readers *readers;         /* NULL while none run */
    int reader_count;                   /* as in the options */
    struct mk_discarded *discarded;     /* buffers to unmap once the lock is released */

    pthread_mutex_t saving; /* held throughout a save, and taken before `lock` */
    struct mk_profile profile;
    struct mk_trace trace;
};

static inline int64_t mk_entry_expert(const struct mk_entry *entry) {
    return entry - entry->cached_layer->entries;
}

/* Takes the lock. Fails in a forked child, which has no reader threads. */
moekit_status mk_cache_lock(moekit_cache *cache, moekit_error *error);

/* Wakes the calls that wait for room, releases the lock, and unmaps the discarded buffers. */
void mk_cache_unlock(moekit_cache *cache);

/* The same, for a thread that has made no room. */
void mk_cache_unlock_without_waking(moekit_cache *cache);

/* Takes over a buffer, which may be empty, to unmap it later. Unmapping an expert can take
 * milliseconds, and every call would wait that long for the lock. Needs the lock. */
void mk_cache_discard(moekit_cache *cache, struct mk_pages *buffer);

/* Releases the lock and one reference. The last reference frees the cache. */
void mk_cache_release(moekit_cache *cache);

#endif
