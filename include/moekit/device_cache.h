/* One budget of device memory for the routed experts of any number of layers. The device computes
 * the experts that it holds, and the CPU computes the others at the same time. Behind it stands the
 * host's memory, and behind that the disk if the layers have a moekit_cache too.
 *
 * While decoding, a few of the experts that were missed are uploaded in the background. A prompt
 * streams the experts that have many tokens through a small part of the cache.
 *
 * The device and the CPU round differently, so a token's last bits depend on what the cache holds.
 * Set `fixed` to make them repeat. */
#ifndef MOEKIT_DEVICE_CACHE_H
#define MOEKIT_DEVICE_CACHE_H

#include <moekit/cache.h>
#include <moekit/device.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct moekit_device_cache_options {
    size_t size;
    /* Bytes of routed experts. 0 takes most of what is free on the device at the first call. The
     * routers, the shared experts and the workspaces come on top. */
    int64_t memory;
    int64_t reserve; /* with a `memory` of 0: bytes that the host will still need on the device */

    /* In a call of more than 16 tokens, an expert is uploaded if it has at least this many. 0
     * chooses from the measured speeds of the bus, the device and the CPU; with `fixed` it is 16.
     */
    int64_t upload_tokens;

    /* Each layer gets an equal part of the budget, and fills it once: with its most used experts if
     * its moekit_cache has a profile, and otherwise with the first. The same call then always gives
     * the same bits. It needs a `memory`, and fails instead of shrinking. */
    bool fixed;
} moekit_device_cache_options;

static inline moekit_device_cache_options moekit_default_device_cache_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_device_cache_options);
}

/* Layers join through moekit_options.device_cache, and their weights must then outlive them. A
 * layer that joins empties the cache, so make all of them before the first call. Any number of
 * threads may use the layers at once, but a forked child may not. `options` may be NULL. */
MOEKIT_API moekit_status moekit_device_cache_create(moekit_device *device,
                                                    const moekit_device_cache_options *options,
                                                    moekit_device_cache **cache,
                                                    moekit_error *error);

/* Its layers stay usable, and the cache is freed with the last of them. */
MOEKIT_API void moekit_device_cache_free(moekit_device_cache *cache);

/* Waits for the running calls, and gives the cache's memory back to the device. The next call
 * starts an empty cache with this `memory`, which means what it does in the options. */
MOEKIT_API moekit_status moekit_device_cache_resize(moekit_device_cache *cache, int64_t memory,
                                                    moekit_error *error);

/* A hit or a miss is one expert in one call, however many tokens use it. */
typedef struct moekit_device_cache_counters {
    size_t size;
    int64_t budget;         /* 0 while an automatic one has yet to be chosen */
    int64_t expert_bytes;   /* what holding every routed expert of its layers would take */
    int64_t reserved_bytes; /* the room that it has now, which is less if the device ran short */
    int64_t resident_bytes;
    int64_t hits, misses;
    int64_t streamed; /* the misses that a prompt uploaded; the CPU computed the others */
    int64_t uploads, failed_uploads, evictions; /* experts */
    int64_t bytes_uploaded;
    int64_t shrinks; /* how often it made way because the device was out of memory */
} moekit_device_cache_counters;

static inline moekit_device_cache_counters moekit_default_device_cache_counters(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_device_cache_counters);
}

MOEKIT_API void moekit_device_cache_count(moekit_device_cache *cache,
                                          moekit_device_cache_counters *counters);

#ifdef __cplusplus
}
#endif
#endif
