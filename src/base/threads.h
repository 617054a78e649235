/* All threading goes through OpenMP, so that moekit shares its host's workers. */
#ifndef MK_BASE_THREADS_H
#define MK_BASE_THREADS_H

#include "base/error.h"

int mk_default_threads(void);

/* A run of units of work, and the worker (below the thread count) that it was given to. */
struct mk_range {
    int64_t begin, end;
    int thread;
};

typedef void mk_task(const void *context, struct mk_range range);

/* Covers units 0 to `units` with calls of `task`. Which thread gets which range varies from run to
 * run, so no result may depend on it. */
void mk_parallel(int threads, int64_t units, mk_task *task, const void *context);

/* Runs `wait` on the calling thread while the workers sleep. Between two tasks they would spin, on
 * the cores that whatever it waits for may need. */
void mk_rest(int threads, void (*wait)(void *context), void *context);

typedef moekit_status mk_fallible_task(const void *context, struct mk_range range,
                                       moekit_error *error);

/* The same for tasks that can fail. Reports the failure of the lowest range. */
moekit_status mk_parallel_try(int threads, int64_t units, mk_fallible_task *task,
                              const void *context, moekit_error *error);

#endif
