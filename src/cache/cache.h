/* The expert cache's state, which one lock guards. Buffers are filled outside it. */
#ifndef MK_CACHE_CACHE_H
#define MK_CACHE_CACHE_H

#include "cache/policy.h"
#include "cache/profile.h"
#include "cache/trace.h"
#include "store/store.h"
#include <moekit/cache.h>
#include <sys/types.h>

enum mk_residence { MK_ABSENT, MK_LOADING, MK_RESIDENT, MK_FAILED };

TAILQ_HEAD(mk_queue, mk_entry);

/* One expert. */
struct mk_entry {
    struct mk_cached_layer *cached_layer;
    struct mk_weights *weights; /* [MK_PROJECTIONS] */
    int64_t bytes;              /* of its buffer; 0 for a shared expert that is not there */
    struct mk_pages buffer;
    enum mk_residence residence;
    int holds, wants; /* by running calls: those that use it now, and those that will */
    bool pinned, prefetched;

    /* While loading. */
    struct mk_queue *queue; /* NULL once readers have taken all its matrices */
    TAILQ_ENTRY(mk_entry) link;
    int next_matrix, reading;
    bool failed;
};

/* A layer's place in a cache. */
struct mk_cached_layer {
    struct mk_usage usage; /* first, so that the policy's victim leads back here */
    moekit_cache *cache;
    int64_t index, serial;
    int64_t largest;                   /* of its entries */
    struct mk_profile_layer *profiled; /* or NULL */
    moekit_error failure;              /* the last of its loads to fail */
    struct mk_entry entries[];         /* the shared expert last */
};

struct moekit_cache {
    pthread_mutex_t lock;
    pthread_cond_t work;    /* readers wait here */
    pthread_cond_t changed; /* a load has ended, or a buffer has come free */
    pid_t process;
    int64_t references; /* the caller's, and one for each cached layer */
    int64_t serials;
    moekit_cache_counters counters;
    atomic_bool streaming; /* its experts do not all fit */
    struct mk_policy policy;

    struct mk_queue urgent, background;
    pthread_t readers[MOEKIT_MAX_READERS];
    int reader_count;
    bool closing;

    struct mk_profile profile;
    struct mk_trace trace;
};

static inline int64_t mk_entry_expert(const struct mk_entry *entry) {
    return entry - entry->cached_layer->entries;
}

/* Takes the lock, unless this is a forked child, which has no readers. */
moekit_status mk_cache_lock(moekit_cache *cache, moekit_error *error);

/* Wakes whoever waits for room, and releases the lock. */
void mk_cache_unlock(moekit_cache *cache);

/* Releases the lock and one reference. */
void mk_cache_release(moekit_cache *cache);

#endif
