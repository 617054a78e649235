#include "cache/readers.h"

#include "cache/entry.h"
#include "os/process.h"
#include "os/system.h"
#include "threads/parallel.h"
#include <stdlib.h>

/* A disk needs several requests at once to be busy, and a large machine can pack with more. */
enum { FEWEST_READERS = 8, MOST_READERS = 32 };

/* The default of 8 MiB each would take more address space than a small budget does. */
enum { STACK_BYTES = 1 << 20 };

/* This is apart from the cache, since new readers may start while the old ones are ending. */
struct mk_readers {
    moekit_cache *cache;
    bool stopping;
    int count;
    pthread_t threads[];
};

/* Records the outcome of a reader's work on an entry, and ends the load if that was the last. */
static void end_work(struct mk_entry *entry, moekit_status status, moekit_error *error) {
    if (status != MOEKIT_OK) {
        mk_add_context(error, "expert %" PRId64 " of layer %" PRId64, mk_entry_expert(entry),
                       entry->cached_layer->index);
        entry->cached_layer->failure = *error;
        entry->failed = true;
    }
    entry->reading--;
    if (!entry->queue || entry->failed) mk_entry_dequeue(entry);
}

/* Mapping and unmapping can take milliseconds, so the lock is released for them. */
static void map_buffer(moekit_cache *cache, struct mk_entry *entry) {
    struct mk_pages buffer = entry->buffer;
    entry->reading++;
    mk_cache_unlock_without_waking(cache);
    moekit_error error;
    moekit_status status = mk_pages_resize(&buffer, entry->bytes, &error);
    pthread_mutex_lock(&cache->lock);
    entry->buffer = buffer;
    if (status == MOEKIT_OK) mk_entry_start_reading(entry);
    end_work(entry, status, &error);
}

/* Readers divide an expert by matrix, so that even a single miss has several requests in flight. */
static void read_next_matrix(moekit_cache *cache, struct mk_entry *entry,
                             struct mk_file_window *window) {
    struct mk_weights *weights = &entry->weights[entry->next_matrix];
    bool last = entry->next_matrix + 1 == MK_PROJECTIONS;
    int count = !last && mk_sources_interleave(&weights[0].source, &weights[1].source) ? 2 : 1;
    entry->next_matrix += count;
    entry->reading++;
    if (entry->next_matrix == MK_PROJECTIONS) mk_entry_dequeue(entry);
    mk_cache_unlock_without_waking(cache);

    /* While all experts fit, each is read only once, and the page cache speeds up the next run. */
    window->direct = cache->streaming;
    window->bytes_read = 0;
    moekit_error error;
    moekit_status status = mk_weights_pack(weights, count, window, &error);

    pthread_mutex_lock(&cache->lock);
    cache->counters.bytes_read += window->bytes_read;
    end_work(entry, status, &error);
}

/* Passes over the entries whose buffer another reader is still mapping. */
static struct mk_entry *next_in(const struct mk_queue *queue) {
    struct mk_entry *entry = queue->first;
    while (entry && !mk_entry_is_mapped(entry) && entry->reading) entry = entry->next;
    return entry;
}

static void *serve(void *context) {
    const struct mk_readers *readers = context;
    moekit_cache *cache = readers->cache;
    struct mk_page_pool pool = {0};
    struct mk_file_window window = {.pool = &pool};
    pthread_mutex_lock(&cache->lock);
    while (!readers->stopping) {
        struct mk_entry *entry = next_in(&cache->urgent);
        if (!entry) entry = next_in(&cache->background);
        if (!entry) pthread_cond_wait(&cache->work, &cache->lock);
        else if (mk_entry_is_mapped(entry)) read_next_matrix(cache, entry, &window);
        else map_buffer(cache, entry);
    }
    pthread_mutex_unlock(&cache->lock);
    mk_pool_free(&pool);
    return NULL;
}

/* Returns the error number that stopped it short of `count`, or 0. */
static int create_threads(struct mk_readers *readers, int count) {
    int fault = 0;
    while (!fault && readers->count < count) {
        fault = mk_start_background(&readers->threads[readers->count], STACK_BYTES, serve, readers);
        readers->count += !fault;
    }
    return fault;
}

moekit_status mk_readers_start(moekit_cache *cache, moekit_error *error) {
    if (cache->readers) return MOEKIT_OK;
    int count = cache->reader_count;
    if (!count) count = (int)mk_max(FEWEST_READERS, mk_min(mk_default_threads(), MOST_READERS));
    struct mk_readers *readers = calloc(1, sizeof *readers + count * sizeof(pthread_t));
    if (!readers) return mk_fail_memory(error, "the reader threads");
    readers->cache = cache;
    int fault = create_threads(readers, count);
    if (readers->count) { /* fewer than were asked for are only slower */
        cache->readers = readers;
        return MOEKIT_OK;
    }
    free(readers);
    return mk_fail(error, MOEKIT_ERR_MEMORY, "cannot start a reader thread: %s", strerror(fault));
}

void mk_readers_stop_if_idle(moekit_cache *cache) {
    struct mk_readers *readers = cache->readers;
    if (!readers || cache->policy.layer_count) return;
    cache->readers = NULL;
    readers->stopping = true;
    pthread_cond_broadcast(&cache->work);
    mk_cache_unlock(cache);
    for (int i = 0; i < readers->count; i++) pthread_join(readers->threads[i], NULL);
    free(readers);
    pthread_mutex_lock(&cache->lock);
}
