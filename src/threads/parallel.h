/* All threading goes through OpenMP, so that moekit shares its host's workers. */
#ifndef MK_THREADS_PARALLEL_H
#define MK_THREADS_PARALLEL_H

#include "base/error.h"

/* Returns the number of threads that OpenMP would use, capped by this process's allowed CPUs and
 * CPU quota. */
int mk_default_threads(void);

/* Consecutive units of work, and the index of the thread that runs them. */
struct mk_range {
    int64_t begin, end;
    int thread;
};

typedef void mk_task(const void *context, struct mk_range range);

/* A parallel loop: calls `task` on ranges that together cover units 0 to `units`. Which thread gets
 * which range varies from run to run, and fewer than `threads` may take part, so no result may
 * depend on either. */
void mk_parallel(int threads, int64_t units, mk_task *task, const void *context);

/* Within a task, calls `begin` unless the task already has, and calls `end` when the task returns
 * or asks for another set-up. It is for state that a host's thread must not be left with. */
void mk_set_up_task(void (*begin)(void), void (*end)(void));

enum { MK_SMALL_BATCH = 4 }; /* tokens */

/* Returns the threads for a loop that does little per token. One thread finishes a small batch
 * sooner than it can be handed out. */
static inline int mk_threads_for_tokens(int threads, int64_t tokens) {
    return tokens <= MK_SMALL_BATCH ? 1 : threads;
}

typedef moekit_status mk_body(void *context, moekit_error *error);

/* Runs `body` on the calling thread while the workers wait, so that all its parallel loops share
 * one OpenMP region. If `body` blocks, the workers sleep and leave their CPUs to others. */
moekit_status mk_parallel_region(int threads, mk_body *body, void *context, moekit_error *error);

typedef moekit_status mk_fallible_task(const void *context, struct mk_range range,
                                       moekit_error *error);

/* mk_parallel() for tasks that can fail. If several do, it reports the one with the lowest
 * range. */
moekit_status mk_parallel_try(int threads, int64_t units, mk_fallible_task *task,
                              const void *context, moekit_error *error);

#endif
