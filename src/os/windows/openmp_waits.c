/* Lets GCC's OpenMP spin for a moment before it sleeps, as it does on Linux.
 *
 * On Windows its barriers are made of winpthreads' semaphores and mutexes, which sleep in the
 * kernel at once. A parallel region passes several barriers, and for one token they would take
 * about as long as the work. The linker routes those calls here: see cmake/windows.cmake.
 *
 * The host may have workers of another OpenMP runtime, so the spin is short and gives way to them.
 */
#include "os/clock.h"
#include "os/processor.h"
#include "os/windows/win32.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

static double spin_seconds = 200e-6;

__attribute__((constructor)) static void read_wait_policy(void) {
    const char *policy = getenv("OMP_WAIT_POLICY");
    if (policy && !strcasecmp(policy, "passive")) spin_seconds = 0;
}

static bool spin_to_take(bool (*take)(void *object), void *object) {
    enum { SPINS = 64 }; /* between yields */
    if (take(object)) return true;
    for (double start = mk_seconds_now(); mk_seconds_now() - start < spin_seconds; SwitchToThread())
        for (int i = 0; i < SPINS; i++) {
            mk_pause();
            if (take(object)) return true;
        }
    return false;
}

/* A semaphore is only its count, which fits in a sem_t. */
static bool take_one(void *object) {
    atomic_int *count = object;
    for (int seen = *count; seen > 0;)
        if (atomic_compare_exchange_weak(count, &seen, seen - 1)) return true;
    return false;
}

static bool take_mutex(void *mutex) { return pthread_mutex_trylock(mutex) == 0; }

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
int __wrap_sem_init(atomic_int *count, int shared, unsigned value) {
    (void)shared;
    atomic_init(count, (int)value);
    return 0;
}

int __wrap_sem_destroy(atomic_int *count) {
    (void)count;
    return 0;
}

int __wrap_sem_post(atomic_int *count) {
    ++*count;
    WakeByAddressSingle((void *)count);
    return 0;
}

int __wrap_sem_wait(atomic_int *count) {
    if (spin_to_take(take_one, (void *)count)) return 0;
    while (!take_one((void *)count)) WaitOnAddress((void *)count, &(int){0}, sizeof(int), INFINITE);
    return 0;
}

int __wrap_sem_trywait(atomic_int *count) {
    if (take_one((void *)count)) return 0;
    errno = EAGAIN;
    return -1;
}

int __wrap_sem_getvalue(const atomic_int *count, int *value) {
    *value = *count;
    return 0;
}

int __real_pthread_mutex_lock(pthread_mutex_t *mutex);

int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex) {
    return spin_to_take(take_mutex, mutex) ? 0 : __real_pthread_mutex_lock(mutex);
}
// NOLINTEND(bugprone-reserved-identifier)
