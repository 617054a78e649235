/* Adding a layer to a cache, removing it, and loading its experts before a call needs them. The
 * caller has checked all expert ids. An id of -1 is skipped. */
#ifndef MK_CACHE_CACHED_LAYER_H
#define MK_CACHE_CACHED_LAYER_H

#include "cache/cache.h"

/* `weights` has MK_PROJECTIONS matrices for each routed expert and then for the shared one. */
moekit_status mk_cached_layer_create(moekit_cache *cache, struct mk_weights *weights,
                                     int64_t experts, int64_t index,
                                     struct mk_cached_layer **cached_layer, moekit_error *error);

/* Cancels its queued reads, and waits for those in progress. */
void mk_cached_layer_free(struct mk_cached_layer *cached_layer);

/* Records a finished call, if the cache has a trace. It sets `call.layer` itself. */
void mk_cached_layer_trace(const struct mk_cached_layer *cached_layer, struct mk_trace_call call);

/* Loads as many of experts `first` to `end` as fit without evicting any. */
moekit_status mk_cached_layer_fill(struct mk_cached_layer *cached_layer, int64_t first, int64_t end,
                                   moekit_error *error);

/* These do what the moekit_layer_*() functions of the same names promise. */
moekit_status mk_cached_layer_wait(struct mk_cached_layer *cached_layer, moekit_error *error);
moekit_status mk_cached_layer_prefetch(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                       int64_t count, moekit_error *error);
moekit_status mk_cached_layer_pin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                  int64_t count, moekit_error *error);
moekit_status mk_cached_layer_unpin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                    int64_t count, moekit_error *error);

#endif
