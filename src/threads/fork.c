#include "threads/fork.h"
#include "os/process.h"

/* Critical sections share `sections`, and a fork takes it exclusively. A fork that waits also holds
 * `entrance`, so that new sections cannot keep it waiting forever. */
static pthread_rwlock_t sections = PTHREAD_RWLOCK_INITIALIZER;
static pthread_mutex_t entrance = PTHREAD_MUTEX_INITIALIZER;

/* A process has at most one thread that came through a fork, so one helper is enough. */
static struct helper {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool exists;
    void (*job)(void *context); /* NULL while it is idle */
    void *context;
} helper = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static _Thread_local enum { UNKNOWN, ORDINARY, SURVIVOR } this_thread;

void mk_lock_against_fork(pthread_mutex_t *mutex) {
    pthread_mutex_lock(&entrance);
    pthread_rwlock_rdlock(&sections);
    pthread_mutex_unlock(&entrance);
    pthread_mutex_lock(mutex);
}

void mk_unlock_against_fork(pthread_mutex_t *mutex) {
    pthread_mutex_unlock(mutex);
    pthread_rwlock_unlock(&sections);
}

static void before_fork(void) {
    pthread_mutex_lock(&entrance);
    pthread_rwlock_wrlock(&sections);
    pthread_rwlock_unlock(&sections);
}

static void in_parent(void) { pthread_mutex_unlock(&entrance); }

static void in_child(void) {
    pthread_mutex_unlock(&entrance);
    helper =
        (struct helper){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    this_thread = SURVIVOR;
}

/* At load time, because the host may start OpenMP's workers and fork before moekit's first call. */
__attribute__((constructor)) static void watch_forks(void) {
    mk_on_fork(before_fork, in_parent, in_child);
}

bool mk_survived_fork(void) {
    /* Only the system knows of a fork that came before the library was loaded. */
    if (this_thread == UNKNOWN) this_thread = mk_is_forked_main_thread() ? SURVIVOR : ORDINARY;
    return this_thread == SURVIVOR;
}

static void *run_jobs(void *unused) {
    pthread_mutex_lock(&helper.lock);
    for (;;) {
        while (!helper.job) pthread_cond_wait(&helper.changed, &helper.lock);
        pthread_mutex_unlock(&helper.lock);
        helper.job(helper.context);
        pthread_mutex_lock(&helper.lock);
        helper.job = NULL;
        pthread_cond_broadcast(&helper.changed);
    }
    return unused;
}

bool mk_helper_start(void (*job)(void *context), void *context) {
    pthread_t thread;
    if (!helper.exists) {
        if (pthread_create(&thread, NULL, run_jobs, NULL) != 0) return false;
        pthread_detach(thread);
        helper.exists = true;
    }
    pthread_mutex_lock(&helper.lock);
    helper.job = job;
    helper.context = context;
    pthread_mutex_unlock(&helper.lock);
    pthread_cond_broadcast(&helper.changed);
    return true;
}

void mk_helper_wait(void) {
    pthread_mutex_lock(&helper.lock);
    while (helper.job) pthread_cond_wait(&helper.changed, &helper.lock);
    pthread_mutex_unlock(&helper.lock);
}
