/* What it takes for a forked child to go on computing.
 *
 * Only the thread that called fork() exists in the child. A mutex that another thread held stays
 * locked forever, and GCC's OpenMP waits forever for the workers that this thread used to have. */
#ifndef MK_THREADS_FORK_H
#define MK_THREADS_FORK_H

#include <pthread.h>
#include <stdbool.h>

/* Locks a mutex that a child may need too. A fork waits until no such mutex is held, so a thread
 * must hold only one of them at a time. */
void mk_lock_against_fork(pthread_mutex_t *mutex);
void mk_unlock_against_fork(pthread_mutex_t *mutex);

/* Whether the calling thread came through a fork, and so must not open an OpenMP region. */
bool mk_survived_fork(void);

/* Starts `job` on the calling thread's helper thread, which OpenMP gives new workers. Returns false
 * if there is no helper and none can be created. Otherwise mk_helper_wait() must follow. */
bool mk_helper_start(void (*job)(void *context), void *context);
void mk_helper_wait(void);

#endif
