#include "cache/entry.h"

#include "base/sanitizer.h"

/* Makes the entry absent, and hands its buffer to the caller. */
static struct mk_pages vacate(struct mk_entry *entry) {
    struct mk_pages buffer = entry->buffer;
    if (entry->residence != MK_ABSENT)
        entry->cached_layer->cache->counters.resident_bytes -= entry->bytes;
    for (int i = 0; i < MK_PROJECTIONS; i++) atomic_store(&entry->weights[i].loaded, false);
    entry->buffer = (struct mk_pages){0};
    entry->residence = MK_ABSENT;
    entry->prefetched = false;
    mk_usage_set_priority(&entry->cached_layer->usage, mk_entry_expert(entry), MK_UNEVICTABLE);
    return buffer;
}

void mk_entry_drop(struct mk_entry *entry) {
    struct mk_pages buffer = vacate(entry);
    mk_cache_discard(entry->cached_layer->cache, &buffer);
}

void mk_entry_settle(struct mk_entry *entry) {
    /* Once the calls that hold it have seen the failure, the next call may try again. */
    if (entry->residence == MK_FAILED && !entry->holds) mk_entry_drop(entry);
    enum mk_eviction_priority priority = entry->wants        ? MK_NEEDED
                                         : entry->prefetched ? MK_PREFETCHED
                                                             : MK_IDLE;
    if (entry->residence != MK_RESIDENT || entry->holds || entry->pinned) priority = MK_UNEVICTABLE;
    mk_usage_set_priority(&entry->cached_layer->usage, mk_entry_expert(entry), priority);
}

/* Evicts until `bytes` fit. It leaves the last victim's pages in `buffer`: reusing them saves the
 * system from clearing new ones. */
static bool make_room(moekit_cache *cache, int64_t bytes, enum mk_eviction_priority most,
                      struct mk_pages *buffer) {
    while (cache->counters.budget - cache->counters.resident_bytes < bytes) {
        mk_cache_discard(cache, buffer);
        struct mk_usage *victim = mk_policy_victim(&cache->policy);
        if (!victim || victim->priorities[victim->weakest] > most) return false;
        *buffer = vacate(&((struct mk_cached_layer *)victim)->entries[victim->weakest]);
        cache->counters.evictions++;
    }
    return true;
}

static void enqueue(struct mk_entry *entry, struct mk_queue *queue) {
    if (entry->queue) MK_LIST_REMOVE(entry->queue, entry);
    entry->queue = queue;
    MK_LIST_APPEND(queue, entry);
}

void mk_entry_fetch(struct mk_entry *entry, struct mk_queue *queue,
                    enum mk_eviction_priority most) {
    moekit_cache *cache = entry->cached_layer->cache;
    if (entry->queue == &cache->background) enqueue(entry, queue);
    if (entry->residence != MK_ABSENT || !make_room(cache, entry->bytes, most, &entry->buffer))
        return;
    cache->counters.resident_bytes += entry->bytes;
    entry->residence = MK_LOADING;
    entry->next_matrix = 0;
    entry->failed = false;
    enqueue(entry, queue);
    if (mk_entry_is_mapped(entry)) mk_entry_start_reading(entry);
    else pthread_cond_signal(&cache->work);
}

void mk_entry_start_reading(struct mk_entry *entry) {
    MK_UNPOISON(entry->buffer.data, entry->buffer.bytes);
    mk_weights_place(entry->weights, MK_PROJECTIONS, entry->buffer.data);
    for (int i = 0; i < MK_PROJECTIONS; i++) pthread_cond_signal(&entry->cached_layer->cache->work);
}

void mk_entry_dequeue(struct mk_entry *entry) {
    if (entry->queue) MK_LIST_REMOVE(entry->queue, entry);
    entry->queue = NULL;
    if (entry->reading) return;
    bool whole = entry->next_matrix == MK_PROJECTIONS && !entry->failed;
    entry->residence = whole ? MK_RESIDENT : MK_FAILED;
    mk_entry_settle(entry);
    pthread_cond_broadcast(&entry->cached_layer->cache->changed);
}

void mk_entry_cancel_if_unneeded(struct mk_entry *entry) {
    bool needed = entry->wants || entry->holds || entry->pinned;
    bool started = entry->next_matrix || entry->reading;
    if (entry->queue && !needed && !started) mk_entry_dequeue(entry);
}

void mk_entry_await(const struct mk_entry *entry) {
    moekit_cache *cache = entry->cached_layer->cache;
    while (entry->residence == MK_LOADING) pthread_cond_wait(&cache->changed, &cache->lock);
}

moekit_status mk_entry_status(const struct mk_entry *entry, moekit_error *error) {
    const moekit_error *failure = &entry->cached_layer->failure;
    if (entry->residence != MK_FAILED) return MOEKIT_OK;
    return mk_fail(error, failure->status, "%s", failure->message);
}
