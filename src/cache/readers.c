#include "cache/readers.h"

#include "cache/entry.h"
#include "threads/parallel.h"
#include <signal.h>

/* A disk needs several requests at once, and a large machine can pack with more. */
enum { FEWEST_READERS = 8, MOST_READERS = 32 };

/* Readers share an expert matrix by matrix, so that even one miss has several requests out. */
static void read_next_matrix(moekit_cache *cache, struct mk_entry *entry,
                             struct mk_file_window *window) {
    struct mk_weights *weights = &entry->weights[entry->next_matrix];
    bool last = entry->next_matrix + 1 == MK_PROJECTIONS;
    int count = !last && mk_sources_interleave(&weights[0].source, &weights[1].source) ? 2 : 1;
    entry->next_matrix += count;
    entry->reading++;
    if (entry->next_matrix == MK_PROJECTIONS) mk_entry_dequeue(entry);
    pthread_mutex_unlock(&cache->lock);

    /* While all experts fit, each is read once, and the page cache speeds up the next start. */
    window->direct = cache->streaming;
    window->bytes_read = 0;
    moekit_error error;
    moekit_status status = mk_weights_pack(weights, count, window, &error);

    pthread_mutex_lock(&cache->lock);
    cache->counters.bytes_read += window->bytes_read;
    if (status != MOEKIT_OK) {
        mk_add_context(&error, "expert %" PRId64 " of layer %" PRId64, mk_entry_expert(entry),
                       entry->cached_layer->index);
        entry->cached_layer->failure = error;
        entry->failed = true;
    }
    entry->reading--;
    if (!entry->queue || entry->failed) mk_entry_dequeue(entry);
}

static void *serve(void *context) {
    moekit_cache *cache = context;
    struct mk_file_window window = {0};
    pthread_mutex_lock(&cache->lock);
    while (!cache->closing) {
        struct mk_entry *entry = TAILQ_FIRST(&cache->urgent);
        if (!entry) entry = TAILQ_FIRST(&cache->background);
        if (entry) read_next_matrix(cache, entry, &window);
        else pthread_cond_wait(&cache->work, &cache->lock);
    }
    pthread_mutex_unlock(&cache->lock);
    mk_file_window_free(&window);
    return NULL;
}

moekit_status mk_readers_start(moekit_cache *cache, int count, moekit_error *error) {
    if (!count) count = (int)mk_max(FEWEST_READERS, mk_min(mk_default_threads(), MOST_READERS));
    sigset_t all;
    sigset_t callers;
    sigfillset(&all); /* the host's signals are not ours to take */
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int fault = 0;
    while (!fault && cache->reader_count < count) {
        fault = pthread_create(&cache->readers[cache->reader_count], NULL, serve, cache);
        cache->reader_count += !fault;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!fault) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_MEMORY, "cannot start a reading thread: %s", strerror(fault));
}

void mk_readers_stop(moekit_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_cond_broadcast(&cache->work);
    pthread_mutex_unlock(&cache->lock);
    for (int i = 0; i < cache->reader_count; i++) pthread_join(cache->readers[i], NULL);
}
