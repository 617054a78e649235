/* A layer in a cache: joining, leaving, and loading ahead of need. Expert ids have been checked,
 * and -1 is skipped. */
#ifndef MK_CACHE_CACHED_LAYER_H
#define MK_CACHE_CACHED_LAYER_H

#include "cache/cache.h"

/* `weights` has MK_PROJECTIONS matrices for each routed expert and then for the shared one. */
moekit_status mk_cached_layer_create(moekit_cache *cache, struct mk_weights *weights,
                                     int64_t experts, int64_t index,
                                     struct mk_cached_layer **cached_layer, moekit_error *error);

/* Waits for the readers to let go of its matrices. */
void mk_cached_layer_free(struct mk_cached_layer *cached_layer);

/* Fills in the call's layer. */
void mk_cached_layer_trace(const struct mk_cached_layer *cached_layer, struct mk_trace_call call);

/* Loads as many of experts `first` to `end` as fit without evicting any. */
moekit_status mk_cached_layer_fill(struct mk_cached_layer *cached_layer, int64_t first, int64_t end,
                                   moekit_error *error);

moekit_status mk_cached_layer_prefetch(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                       int64_t count, moekit_error *error);
moekit_status mk_cached_layer_pin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                  int64_t count, moekit_error *error);
moekit_status mk_cached_layer_unpin(struct mk_cached_layer *cached_layer, const int32_t *ids,
                                    int64_t count, moekit_error *error);

#endif
