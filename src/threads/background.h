/* Threads that work beside the caller, outside its OpenMP team. */
#ifndef MK_THREADS_BACKGROUND_H
#define MK_THREADS_BACKGROUND_H

#include <pthread.h>

/* Starts a thread that takes no signals, since those are for the host's own threads. A
 * `stack_bytes` of 0 is the system's default. Returns an error number, or 0. */
int mk_start_background(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *context);

#endif
