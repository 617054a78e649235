/* Creating, locking, saving and freeing a cache. */
#include "cache/cache.h"

#include "base/sanitizer.h"
#include "base/sized.h"
#include "cache/readers.h"
#include "os/process.h"
#include <stdlib.h>

static moekit_status build(moekit_cache *cache, const moekit_cache_options *given,
                           moekit_error *error) {
    moekit_cache_options options = moekit_default_cache_options();
    if (given) MK_TRY(mk_sized_read(&options, sizeof options, given, "the cache's options", error));
    MK_TRY(mk_check_range("memory", options.memory, 0, MOEKIT_UNLIMITED, error));
    MK_TRY(mk_check_range("reserve", options.reserve, 0, INT64_MAX, error));
    MK_TRY(mk_check_range("readers", options.readers, 0, MOEKIT_MAX_READERS, error));
    int64_t budget = options.memory ? options.memory : moekit_automatic_budget(options.reserve);
    cache->counters.budget = budget;
    if (options.profile) MK_TRY(mk_profile_open(&cache->profile, options.profile, budget, error));
    if (options.trace) MK_TRY(mk_trace_open(&cache->trace, options.trace, error));
    if (options.profile && options.trace && !strcmp(cache->profile.path, cache->trace.path))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the profile and the trace would both go to %s",
                       options.trace);
    cache->reader_count = (int)options.readers;
    return MOEKIT_OK;
}

moekit_status moekit_cache_create(const moekit_cache_options *options, moekit_cache **cache,
                                  moekit_error *error) {
    MK_REQUIRE(cache, error);
    moekit_cache *made = malloc(sizeof *made);
    *cache = NULL;
    if (!made) return mk_fail_memory(error, "a cache");
    *made = (moekit_cache){.lock = PTHREAD_MUTEX_INITIALIZER,
                           .work = PTHREAD_COND_INITIALIZER,
                           .changed = PTHREAD_COND_INITIALIZER,
                           .saving = PTHREAD_MUTEX_INITIALIZER,
                           .process = mk_process_id(),
                           .references = 1,
                           .counters = moekit_default_cache_counters()};
    moekit_status status = build(made, options, error);
    if (status == MOEKIT_OK) *cache = made;
    else moekit_cache_free(made);
    return status; // NOLINT(clang-analyzer-unix.Malloc): that was the only reference
}

static moekit_status check_process(const moekit_cache *cache, moekit_error *error) {
    if (cache->process == mk_process_id()) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "an expert cache does not survive a fork: open the model in the child");
}

moekit_status mk_cache_lock(moekit_cache *cache, moekit_error *error) {
    MK_TRY(check_process(cache, error));
    pthread_mutex_lock(&cache->lock);
    return MOEKIT_OK;
}

/* A node of the list is stored in the discarded buffer itself, so discarding cannot fail. */
struct mk_discarded {
    struct mk_pages pages;
    struct mk_discarded *next;
};

void mk_cache_discard(moekit_cache *cache, struct mk_pages *buffer) {
    if (!buffer->data) return;
    struct mk_discarded *node = (struct mk_discarded *)buffer->data;
    MK_UNPOISON(node, sizeof *node);
    *node = (struct mk_discarded){*buffer, cache->discarded};
    cache->discarded = node;
    *buffer = (struct mk_pages){0};
}

void mk_cache_unlock_without_waking(moekit_cache *cache) {
    struct mk_discarded *node = cache->discarded;
    cache->discarded = NULL;
    pthread_mutex_unlock(&cache->lock);
    while (node) {
        struct mk_pages pages = node->pages;
        node = node->next;
        mk_pages_free(&pages);
    }
}

void mk_cache_unlock(moekit_cache *cache) {
    pthread_cond_broadcast(&cache->changed);
    mk_cache_unlock_without_waking(cache);
}

void mk_cache_release(moekit_cache *cache) {
    mk_readers_stop_if_idle(cache);
    bool last = --cache->references == 0;
    mk_cache_unlock(cache);
    if (!last) return;
    mk_profile_close(&cache->profile);
    mk_trace_close(&cache->trace);
    pthread_cond_destroy(&cache->work);
    pthread_cond_destroy(&cache->changed);
    pthread_mutex_destroy(&cache->lock);
    pthread_mutex_destroy(&cache->saving);
    free(cache);
}

void moekit_cache_free(moekit_cache *cache) {
    if (cache && mk_cache_lock(cache, NULL) == MOEKIT_OK) mk_cache_release(cache);
}

moekit_status moekit_cache_save(moekit_cache *cache, moekit_error *error) {
    MK_REQUIRE(cache, error);
    MK_TRY(check_process(cache, error));
    pthread_mutex_lock(&cache->saving);
    moekit_status status = mk_profile_save(&cache->profile, &cache->lock, error);
    if (status == MOEKIT_OK) status = mk_trace_save(&cache->trace, error);
    pthread_mutex_unlock(&cache->saving);
    return status;
}

void moekit_cache_count(moekit_cache *cache, moekit_cache_counters *counters) {
    if (!cache || !counters || mk_cache_lock(cache, NULL) != MOEKIT_OK) return;
    MK_SIZED_FILL(moekit_cache_counters, counters, &cache->counters);
    mk_cache_unlock(cache);
}
