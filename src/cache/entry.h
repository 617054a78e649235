/* An entry's way into memory and out of it. All of these need the cache's lock. */
#ifndef MK_CACHE_ENTRY_H
#define MK_CACHE_ENTRY_H

#include "cache/cache.h"

/* Follows any change to an entry's residence, holds, wants or marks. */
void mk_entry_settle(struct mk_entry *entry);

/* Has the entry read, through `queue`, unless it is there already. It evicts experts that stand no
 * higher than `most`, and leaves the entry MK_ABSENT if those do not make room. */
void mk_entry_fetch(struct mk_entry *entry, struct mk_queue *queue, enum mk_eviction_priority most);

/* Takes a loading entry off its queue, and ends its load if no reader is at work on it. */
void mk_entry_dequeue(struct mk_entry *entry);

/* Returns once it is not loading, and lets go of the lock meanwhile. */
void mk_entry_await(const struct mk_entry *entry);

/* MOEKIT_OK unless it is MK_FAILED. */
moekit_status mk_entry_status(const struct mk_entry *entry, moekit_error *error);

/* For an entry that is not loading. */
void mk_entry_drop(struct mk_entry *entry);

#endif
