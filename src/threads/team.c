#include "threads/team.h"

#include "base/arena.h"
#include "base/numbers.h"
#include "os/clock.h"
#include "os/processor.h"
#include "threads/fork.h"
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

/* ThreadSanitizer does not see the barriers inside OpenMP's library. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define BEFORE_BARRIER(object) __tsan_release(object)
#define AFTER_BARRIER(object) __tsan_acquire(object)
#else
#define BEFORE_BARRIER(object) (void)(object)
#define AFTER_BARRIER(object) (void)(object)
#endif

static const double spin_seconds = 200e-6;

/* A wait longer than this counts as a stall. Waking or starting threads takes less, and a
 * scheduler's time slice takes more. */
static double least_stall(int size) { return 500e-6 + 20e-6 * size; }

/* A number that only grows, and can be waited for. */
struct counter {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t raised;
};

#define COUNTER_ZERO                                                                               \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER }

static bool spin_for(struct counter *counter, int64_t value) {
    enum { SPINS = 64 }; /* between readings of the clock */
    for (double start = mk_seconds_now(); mk_seconds_now() - start < spin_seconds;)
        for (int i = 0; i < SPINS; i++) {
            if (counter->value >= value) return true;
            mk_pause();
        }
    return false;
}

static void await(struct counter *counter, int64_t value, bool spins) {
    if (counter->value >= value || (spins && spin_for(counter, value))) return;
    pthread_mutex_lock(&counter->lock);
    counter->sleepers++;
    while (counter->value < value) pthread_cond_wait(&counter->raised, &counter->lock);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->lock);
}

static void wake(struct counter *counter) {
    if (!counter->sleepers) return;
    /* Once the lock has been free, every sleeper that was counted is waiting. */
    pthread_mutex_lock(&counter->lock);
    pthread_mutex_unlock(&counter->lock);
    pthread_cond_broadcast(&counter->raised);
}

static void raise_to(struct counter *counter, int64_t value) {
    counter->value = value;
    wake(counter);
}

static void destroy(struct counter *counter) {
    pthread_mutex_destroy(&counter->lock);
    pthread_cond_destroy(&counter->raised);
}

/* The first unit of a thread's range that has not been taken. Any lower value means that the whole
 * range is left. */
struct cursor {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t next;
};

static const int64_t closed = INT64_MAX;

/* Unit numbers continue from one loop to the next. Nothing has to be reset between loops, and a
 * thread that comes late to a loop finds all its units taken. */
struct mk_team {
    struct counter posted, done, dismissed;
    _Atomic int64_t first; /* the first unit of the latest loop */
    _Atomic int participants;
    /* Only a thread that has taken units may read these two, since they change with each loop. */
    mk_task *task;
    const void *context;

    struct cursor *cursors;
    struct mk_team_plan plan;
    mk_float_mode float_mode; /* if the caller flushes denormals to zero, every worker must */
    double stalled;
};

struct posting {
    int64_t first, end;
    int participants;
};

static void take_range(struct mk_team *team, struct posting loop, int owner, int thread) {
    struct mk_range range = mk_initial_range(loop.end - loop.first, loop.participants, owner);
    _Atomic int64_t *cursor = &team->cursors[owner].next;
    int64_t taken = 0;
    for (int64_t seen = *cursor; seen - loop.first < range.end;) {
        int64_t begin = mk_max(seen - loop.first, range.begin);
        int64_t end = begin + mk_ceil_div(range.end - begin, 2);
        if (!atomic_compare_exchange_weak(cursor, &seen, loop.first + end)) continue;
        team->task(team->context, (struct mk_range){begin, end, thread});
        taken += end - begin;
        seen = loop.first + end;
    }
    if (taken && atomic_fetch_add(&team->done.value, taken) + taken == loop.end) wake(&team->done);
}

static void take_ranges(struct mk_team *team, struct posting loop, int thread) {
    take_range(team, loop, thread, thread);
    for (int i = 1; i < loop.participants && team->done.value < loop.end; i++)
        take_range(team, loop, (thread + i) % loop.participants, thread);
}

static void stand_by(struct mk_team *team, int thread) {
    for (int64_t end = 0;;) {
        await(&team->posted, end + 1, team->plan.spins);
        end = team->posted.value;
        if (end == closed) return;
        /* These are read in the reverse of the order of writing, so `first` reveals if a later loop
         * was posted in between. */
        int participants = team->participants;
        int64_t first = team->first;
        if (first < end && thread < participants)
            take_ranges(team, (struct posting){first, end, participants}, thread);
    }
}

static void note_wait(struct mk_team *team, double seconds) {
    if (seconds > least_stall(team->plan.size)) team->stalled += seconds;
}

void mk_team_loop(struct mk_team *team, struct mk_parallel_loop loop) {
    struct posting posting = {team->posted.value, team->posted.value + loop.units,
                              (int)mk_min(mk_min(loop.threads, team->plan.threads), loop.units)};
    team->task = loop.task;
    team->context = loop.context;
    atomic_store_explicit(&team->first, posting.first, memory_order_release);
    atomic_store_explicit(&team->participants, posting.participants, memory_order_release);
    raise_to(&team->posted, posting.end);
    double start = mk_seconds_now();
    take_ranges(team, posting, 0);
    if (team->done.value == posting.end) return;
    double idle = mk_seconds_now();
    await(&team->done, posting.end, team->plan.spins);
    /* A thread that kept its CPU would not need much longer than this one did, so only the wait
     * beyond that counts. */
    if (!loop.may_block) note_wait(team, mk_seconds_now() - idle - (idle - start));
}

static void serve(struct mk_team *team, int thread) {
    if (thread >= team->plan.threads) {
        if (team->plan.parks) await(&team->dismissed, closed, false);
        return;
    }
    mk_float_mode own = mk_get_float_mode();
    mk_set_float_mode(team->float_mode);
    stand_by(team, thread);
    mk_set_float_mode(own);
}

struct leader {
    mk_team_lead *lead;
    void *context;
    double since; /* when it reached one of OpenMP's barriers */
};

static void direct(struct mk_team *team, struct leader *leader) {
    note_wait(team, mk_seconds_now() - leader->since);
    leader->lead(team, leader->context);
    leader->since = mk_seconds_now();
    raise_to(&team->posted, closed);
    raise_to(&team->dismissed, closed);
}

__attribute__((no_sanitize("thread"))) static void run_region(struct mk_team *team,
                                                              struct leader *leader) {
    BEFORE_BARRIER(team);
#pragma omp parallel num_threads(team->plan.size)
    {
        AFTER_BARRIER(team);
        if (omp_get_thread_num() == 0) direct(team, leader);
        else serve(team, omp_get_thread_num());
        BEFORE_BARRIER(leader);
    }
    AFTER_BARRIER(leader);
}

/* On the helper thread, which takes the place of the team's first worker. */
__attribute__((no_sanitize("thread"))) static void run_workers(void *context) {
    struct mk_team *team = context;
    BEFORE_BARRIER(team);
#pragma omp parallel num_threads(team->plan.threads - 1)
    {
        AFTER_BARRIER(team);
        serve(team, omp_get_thread_num() + 1);
        BEFORE_BARRIER(&team->done);
    }
    AFTER_BARRIER(&team->done);
}

/* For a thread that must not open a region itself. Without a helper it does all the work. */
static void run_beside_region(struct mk_team *team, struct leader *leader) {
    bool helped = team->plan.threads > 1 && mk_helper_start(run_workers, team);
    direct(team, leader);
    if (helped) mk_helper_wait();
}

double mk_team_run(struct mk_team_plan plan, mk_team_lead *lead, void *context) {
    struct cursor cursors[plan.threads];
    for (int i = 0; i < plan.threads; i++) atomic_init(&cursors[i].next, 0);
    struct mk_team team = {COUNTER_ZERO,       COUNTER_ZERO, COUNTER_ZERO,
                           .cursors = cursors, .plan = plan, .float_mode = mk_get_float_mode()};
    struct leader leader = {lead, context, mk_seconds_now()};
    if (mk_survived_fork()) run_beside_region(&team, &leader);
    else run_region(&team, &leader);
    note_wait(&team, mk_seconds_now() - leader.since);
    destroy(&team.posted);
    destroy(&team.done);
    destroy(&team.dismissed);
    return team.stalled;
}
