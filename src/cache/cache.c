/* A cache's life, its counters and its files. */
#include "cache/cache.h"

#include "base/sized.h"
#include "cache/readers.h"
#include <stdlib.h>
#include <unistd.h>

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
    return mk_readers_start(cache, (int)options.readers, error);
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
                           .process = getpid(),
                           .references = 1,
                           .counters = moekit_default_cache_counters(),
                           .urgent = TAILQ_HEAD_INITIALIZER(made->urgent),
                           .background = TAILQ_HEAD_INITIALIZER(made->background)};
    moekit_status status = build(made, options, error);
    if (status == MOEKIT_OK) *cache = made;
    else moekit_cache_free(made);
    return status;
}

moekit_status mk_cache_lock(moekit_cache *cache, moekit_error *error) {
    if (cache->process != getpid())
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "an expert cache does not survive a fork: open the model in the child");
    pthread_mutex_lock(&cache->lock);
    return MOEKIT_OK;
}

void mk_cache_unlock(moekit_cache *cache) {
    pthread_cond_broadcast(&cache->changed);
    pthread_mutex_unlock(&cache->lock);
}

void mk_cache_release(moekit_cache *cache) {
    bool last = --cache->references == 0;
    mk_cache_unlock(cache);
    if (!last) return;
    mk_readers_stop(cache);
    mk_profile_close(&cache->profile);
    mk_trace_close(&cache->trace);
    pthread_cond_destroy(&cache->work);
    pthread_cond_destroy(&cache->changed);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

void moekit_cache_free(moekit_cache *cache) {
    if (cache && mk_cache_lock(cache, NULL) == MOEKIT_OK) mk_cache_release(cache);
}

moekit_status moekit_cache_save(moekit_cache *cache, moekit_error *error) {
    MK_REQUIRE(cache, error);
    MK_TRY(mk_cache_lock(cache, error));
    moekit_status status = mk_profile_save(&cache->profile, error);
    mk_cache_unlock(cache);
    return status == MOEKIT_OK ? mk_trace_save(&cache->trace, error) : status;
}

void moekit_cache_count(moekit_cache *cache, moekit_cache_counters *counters) {
    if (!cache || !counters || mk_cache_lock(cache, NULL) != MOEKIT_OK) return;
    MK_SIZED_FILL(moekit_cache_counters, counters, &cache->counters);
    mk_cache_unlock(cache);
}
