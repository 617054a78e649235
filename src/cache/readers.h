/* The threads that read and pack experts. They sleep when there is nothing to read. */
#ifndef MK_CACHE_READERS_H
#define MK_CACHE_READERS_H

#include "cache/cache.h"

/* 0 is the default count. Stop the readers whether this succeeds or not. */
moekit_status mk_readers_start(moekit_cache *cache, int count, moekit_error *error);
void mk_readers_stop(moekit_cache *cache);

#endif
