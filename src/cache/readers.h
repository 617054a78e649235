/* The threads that read and pack experts. They exist only while the cache has layers, and they
 * sleep when there is nothing to read. Both functions need the cache's lock. */
#ifndef MK_CACHE_READERS_H
#define MK_CACHE_READERS_H

#include "cache/cache.h"

/* Does nothing if they are running already. */
moekit_status mk_readers_start(moekit_cache *cache, moekit_error *error);

/* Ends them if the cache has no layers. It releases the lock while it waits for them. */
void mk_readers_stop_if_idle(moekit_cache *cache);

#endif
