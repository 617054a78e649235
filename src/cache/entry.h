/* Loading and evicting one expert. All these functions need the cache's lock. */
#ifndef MK_CACHE_ENTRY_H
#define MK_CACHE_ENTRY_H

#include "cache/cache.h"

/* Updates the entry's eviction priority. Call it after any change to its residence, holds, wants,
 * pin or prefetch mark. */
void mk_entry_settle(struct mk_entry *entry);

/* Puts an absent entry on `queue` to be read. To make room it evicts experts whose priority is at
 * most `most`, and if those are not enough the entry stays MK_ABSENT. An entry that waits in the
 * background queue moves to `queue`. */
void mk_entry_fetch(struct mk_entry *entry, struct mk_queue *queue, enum mk_eviction_priority most);

/* Whether a loading entry's buffer has the right size yet. */
static inline bool mk_entry_is_mapped(const struct mk_entry *entry) {
    return entry->buffer.bytes == entry->bytes;
}

/* Places a loading entry's matrices in its mapped buffer, and wakes readers for them. */
void mk_entry_start_reading(struct mk_entry *entry);

/* Takes a loading entry off its queue, and ends its load if no reader is at work on it. */
void mk_entry_dequeue(struct mk_entry *entry);

/* Cancels a queued load, unless a reader has started on it or anything still needs the expert. */
void mk_entry_cancel_if_unneeded(struct mk_entry *entry);

/* Waits until the entry is not loading. It releases the lock meanwhile. */
void mk_entry_await(const struct mk_entry *entry);

/* Returns the error of an entry that is MK_FAILED, and otherwise MOEKIT_OK. */
moekit_status mk_entry_status(const struct mk_entry *entry, moekit_error *error);

/* Makes an entry that is not loading absent, and discards its buffer. */
void mk_entry_drop(struct mk_entry *entry);

#endif
