#include "base/threads.h"

#include "base/numbers.h"
#include <fenv.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

/* A range is this many times smaller than a thread's even share of what is left. Long ranges keep
 * memory streams running, and the short last ones let the threads finish together. */
enum { RANGES_PER_SHARE = 2 };

int mk_default_threads(void) { return (int)mk_min(omp_get_max_threads(), MOEKIT_MAX_THREADS); }

/* A forked child has none of its parent's workers, and GCC's OpenMP would wait for them forever. */
static bool forked;
static pthread_once_t watching = PTHREAD_ONCE_INIT;

static void note_fork(void) { forked = true; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

static void take_ranges(_Atomic int64_t *next, int threads, int64_t units, mk_task *task,
                        const void *context) {
    for (int64_t begin = 0; begin < units;) {
        int64_t end = begin + mk_max(1, (units - begin) / RANGES_PER_SHARE / threads);
        if (!atomic_compare_exchange_weak(next, &begin, end)) continue;
        task(context, (struct mk_range){begin, end, omp_get_thread_num()});
        begin = end;
    }
}

void mk_parallel(int threads, int64_t units, mk_task *task, const void *context) {
    if (units <= 0) return;
    if (threads == 1 || units == 1 || forked) {
        task(context, (struct mk_range){0, units, 0});
        return;
    }
    pthread_once(&watching, watch_forks);
    _Atomic int64_t next = 0;
    fenv_t callers; /* if the caller flushes denormals to zero, every worker must */
    fegetenv(&callers);
#pragma omp parallel num_threads(threads)
    {
        fenv_t own;
        fegetenv(&own);
        fesetenv(&callers);
        take_ranges(&next, threads, units, task, context);
        fesetenv(&own);
    }
}

void mk_rest(int threads, void (*wait)(void *context), void *context) {
    if (threads == 1 || forked) {
        wait(context);
        return;
    }
    pthread_once(&watching, watch_forks);
    pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
    pthread_rwlock_wrlock(&gate);
#pragma omp parallel num_threads(threads)
    {
        if (omp_get_thread_num() == 0) wait(context);
        else pthread_rwlock_rdlock(&gate);
        pthread_rwlock_unlock(&gate);
    }
    pthread_rwlock_destroy(&gate);
}

struct first_failure {
    pthread_mutex_t lock;
    int64_t begin;
    moekit_error error;
};

struct attempt {
    mk_fallible_task *task;
    const void *context;
    struct first_failure *failure;
};

static void run_attempt(const void *context, struct mk_range range) {
    const struct attempt *attempt = context;
    moekit_error error;
    if (attempt->task(attempt->context, range, &error) == MOEKIT_OK) return;
    pthread_mutex_lock(&attempt->failure->lock);
    if (range.begin < attempt->failure->begin) {
        attempt->failure->begin = range.begin;
        memcpy(&attempt->failure->error, &error, sizeof error);
    }
    pthread_mutex_unlock(&attempt->failure->lock);
}

moekit_status mk_parallel_try(int threads, int64_t units, mk_fallible_task *task,
                              const void *context, moekit_error *error) {
    struct first_failure failure = {PTHREAD_MUTEX_INITIALIZER, .begin = units};
    mk_parallel(threads, units, run_attempt, &(struct attempt){task, context, &failure});
    if (failure.error.status != MOEKIT_OK && error) *error = failure.error;
    return failure.error.status;
}
