/* One budget of memory for the experts of any number of layers. What does not fit is read from its
 * file when a token needs it. The budget changes no bit of any result.
 *
 * The budget covers the packed experts, including the shared ones. Outside it are the routers,
 * latent projections and norms, about 2 KB for each expert, and 8 to 32 reader threads with 3
 * MiB each. A reader's buffer grows to a whole matrix if that is stored transposed, as in GPTQ
 * and AWQ. So that a batch reads each expert only once, the workspace may grow to 1 GiB.
 *
 * Reads bypass the system's page cache, unless all experts fit or the file system cannot do
 * that. */
#ifndef MOEKIT_CACHE_H
#define MOEKIT_CACHE_H

#include <moekit/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEKIT_UNLIMITED INT64_MAX
#define MOEKIT_MAX_READERS 256

/* Reads a size as people write it: "8G", "1.5 GiB", "512M", "1000000" or "unlimited". K, M, G and T
 * are powers of 1024, with or without "iB" or "B". "auto" gives 0. */
MOEKIT_API moekit_status moekit_parse_memory(const char *text, int64_t *bytes, moekit_error *error);

/* The budget that a cache with a `memory` of 0 and this `reserve` would get now, in bytes. It
 * leaves a margin of an eighth of the free memory, or 1 GiB if that is more, but at most a
 * third. */
MOEKIT_API int64_t moekit_automatic_budget(int64_t reserve);

typedef struct moekit_cache_options {
    size_t size;
    int64_t memory;  /* bytes of packed experts; 0: most of what is free now, within any cgroup */
    int64_t reserve; /* with a `memory` of 0: bytes that the host will still need for itself */
    int64_t readers; /* threads that read and pack; 0: a default */

    /* Files that moekit_cache_save() writes, or NULL. If the profile exists, its most used experts
     * are read in the background as their layers are made. A file of any other kind is never
     * replaced: the cache refuses its name. */
    const char *profile; /* how much each expert is used */
    const char *trace;   /* the experts of every call, for `moekit report` */
} moekit_cache_options;

static inline moekit_cache_options moekit_default_cache_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_cache_options);
}

/* Layers join a cache through moekit_options.cache. Any number of threads may use them at once, but
 * a forked child may not. `options` may be NULL. */
MOEKIT_API moekit_status moekit_cache_create(const moekit_cache_options *options,
                                             moekit_cache **cache, moekit_error *error);

/* Adds this run's new counts to the profile, which other processes may share, and writes the trace
 * of the calls that have finished. Neither file appears before the first save. */
MOEKIT_API moekit_status moekit_cache_save(moekit_cache *cache, moekit_error *error);

/* Its layers stay usable, and the cache is freed with the last of them. Saves nothing. */
MOEKIT_API void moekit_cache_free(moekit_cache *cache);

/* A hit or a miss is one expert in one call, however many tokens use it. */
typedef struct moekit_cache_counters {
    size_t size;
    int64_t budget;
    int64_t expert_bytes;                 /* what holding every expert of its layers would take */
    int64_t resident_bytes, pinned_bytes; /* now; the first includes the second */
    int64_t hits, misses;                 /* an expert that was already loading is a hit */
    int64_t prefetches, evictions;        /* experts */
    int64_t bytes_read;                   /* from files */
    double seconds_waited;                /* by calls with nothing left to compute */
} moekit_cache_counters;

static inline moekit_cache_counters moekit_default_cache_counters(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_cache_counters);
}

MOEKIT_API void moekit_cache_count(moekit_cache *cache, moekit_cache_counters *counters);

/* The cache that holds a layer's experts, valid while the layer lives; NULL if it has none. */
MOEKIT_API moekit_cache *moekit_layer_cache(const moekit_layer *layer);

/* The counters of the layer's cache. A layer without one has its own, with an unlimited budget: a
 * miss is then an expert's first use, and nothing counts as waiting. */
MOEKIT_API void moekit_layer_read_counters(const moekit_layer *layer,
                                           moekit_cache_counters *counters);

/* Which experts are in memory at this moment, [experts]. */
MOEKIT_API moekit_status moekit_layer_resident(const moekit_layer *layer, bool *resident,
                                               moekit_error *error);

/* Starts reading these experts, as far as there is room, and returns at once. An id of -1 is
 * skipped. Without a cache it does nothing. */
MOEKIT_API moekit_status moekit_layer_prefetch(const moekit_layer *layer, const int32_t *ids,
                                               int64_t count, moekit_error *error);

/* The same for the experts that the router picks for x. The layer before's input is a good guess at
 * this one's. */
MOEKIT_API moekit_status moekit_layer_prefetch_for(const moekit_layer *layer,
                                                   moekit_workspace *workspace, const float *x,
                                                   const int32_t *token_ids, int64_t tokens,
                                                   moekit_error *error);

/* Waits for the reads that prefetching or a profile has started for this layer, and for a device
 * cache's uploads. Until its next call, the cache then leaves alone any memory that the layer's
 * weights were given in. */
MOEKIT_API moekit_status moekit_layer_wait(const moekit_layer *layer, moekit_error *error);

/* Loads these experts and keeps them until they are unpinned. It pins none of them if that would
 * leave no room to read another. Pins do not nest. */
MOEKIT_API moekit_status moekit_layer_pin(const moekit_layer *layer, const int32_t *ids,
                                          int64_t count, moekit_error *error);
MOEKIT_API moekit_status moekit_layer_unpin(const moekit_layer *layer, const int32_t *ids,
                                            int64_t count, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
