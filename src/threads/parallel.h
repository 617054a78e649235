/* All threading goes through OpenMP, so that moekit shares its host's workers. */
#ifndef MK_THREADS_PARALLEL_H
#define MK_THREADS_PARALLEL_H

#include "base/error.h"

/* What OpenMP would use, within the CPUs and the share of their time that this process may have. */
int mk_default_threads(void);

/* A run of units of work, and the worker (below the thread count) that it was given to. */
struct mk_range {
    int64_t begin, end;
    int thread;
};

typedef void mk_task(const void *context, struct mk_range range);

/* Covers units 0 to `units` with calls of `task`. Which thread gets which range varies from run to
 * run, and fewer than `threads` may take part, so no result may depend on either. */
void mk_parallel(int threads, int64_t units, mk_task *task, const void *context);

enum { MK_SMALL_BATCH = 4 }; /* tokens */

/* For a step that does little for each token: a few are done sooner than they are shared out. */
static inline int mk_threads_for_tokens(int threads, int64_t tokens) {
    return tokens <= MK_SMALL_BATCH ? 1 : threads;
}

typedef moekit_status mk_body(void *context, moekit_error *error);

/* Runs `body` on the calling thread while the workers stand by, so that all its parallel steps
 * share one OpenMP region. If it waits for something they sleep, and leave their CPUs to others. */
moekit_status mk_parallel_region(int threads, mk_body *body, void *context, moekit_error *error);

typedef moekit_status mk_fallible_task(const void *context, struct mk_range range,
                                       moekit_error *error);

/* The same for tasks that can fail. Reports the failure of the lowest range. */
moekit_status mk_parallel_try(int threads, int64_t units, mk_fallible_task *task,
                              const void *context, moekit_error *error);

#endif
