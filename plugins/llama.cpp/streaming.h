/* The process's one expert cache, for models that do not fit and for users who ask for one. */
#ifndef STREAMING_H
#define STREAMING_H

#include "weights.h"
#include <moekit/cache.h>

/* Makes a layer in the cache if its model needs that, and else loads it whole. The caller holds the
 * model's lock. */
moekit_status make_streamed_or_whole(struct block *block, moekit_layer_spec spec,
                                     moekit_options options, moekit_error *error);

/* Returns false if there is no cache. */
bool count_cache(moekit_cache_counters *counters);

/* Writes the profile and the trace, if there are any. */
void save_cache(void);

/* At exit: saves, and lets the cache go with its last layer. */
void finish_cache(void);

#endif
