#include "base/team.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/processor.h"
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

/* Waking or starting threads takes less than this, and a time slice more. */
static double least_stall(int size) { return 500e-6 + 20e-6 * size; }

/* A number that only grows, and can be waited for. */
struct level {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t raised;
};

#define LEVEL_ZERO                                                                                 \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER }

static bool spin_for(struct level *level, int64_t value) {
    enum { SPINS = 64 }; /* between looks at the clock */
    for (double start = mk_seconds_now(); mk_seconds_now() - start < spin_seconds;)
        for (int i = 0; i < SPINS; i++) {
            if (level->value >= value) return true;
            mk_pause();
        }
    return false;
}

static void await(struct level *level, int64_t value, bool spins) {
    if (level->value >= value || (spins && spin_for(level, value))) return;
    pthread_mutex_lock(&level->lock);
    level->sleepers++;
    while (level->value < value) pthread_cond_wait(&level->raised, &level->lock);
    level->sleepers--;
    pthread_mutex_unlock(&level->lock);
}

static void wake(struct level *level) {
    if (!level->sleepers) return;
    pthread_mutex_lock(&level->lock); /* a sleeper that has been counted is now waiting */
    pthread_mutex_unlock(&level->lock);
    pthread_cond_broadcast(&level->raised);
}

static void raise_to(struct level *level, int64_t value) {
    level->value = value;
    wake(level);
}

static void destroy(struct level *level) {
    pthread_mutex_destroy(&level->lock);
    pthread_cond_destroy(&level->raised);
}

/* A share's first unit that nobody has taken, or anything less while the share is whole. */
struct cursor {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t next;
};

static const int64_t closed = INT64_MAX;

/* Units are numbered on through all steps. So nothing is reset between them, and a thread that
 * comes late to a step finds all its units taken. */
struct mk_team {
    struct level posted, done, dismissed;
    _Atomic int64_t first; /* of the step that was posted last */
    _Atomic int sharers;
    mk_task *task; /* these two hold still only for a thread that has taken units */
    const void *context;

    struct cursor *cursors;
    struct mk_team_plan plan;
    mk_float_mode float_mode; /* if the caller flushes denormals to zero, every worker must */
    double stalled;
};

struct posting {
    int64_t first, end;
    int sharers;
};

static void take_share(struct mk_team *team, struct posting step, int owner, int thread) {
    struct mk_range share = mk_share(step.end - step.first, step.sharers, owner);
    _Atomic int64_t *cursor = &team->cursors[owner].next;
    int64_t taken = 0;
    for (int64_t seen = *cursor; seen - step.first < share.end;) {
        int64_t begin = mk_max(seen - step.first, share.begin);
        int64_t end = begin + mk_ceil_div(share.end - begin, 2);
        if (!atomic_compare_exchange_weak(cursor, &seen, step.first + end)) continue;
        team->task(team->context, (struct mk_range){begin, end, thread});
        taken += end - begin;
        seen = step.first + end;
    }
    if (taken && atomic_fetch_add(&team->done.value, taken) + taken == step.end) wake(&team->done);
}

static void take_shares(struct mk_team *team, struct posting step, int thread) {
    take_share(team, step, thread, thread);
    for (int i = 1; i < step.sharers && team->done.value < step.end; i++)
        take_share(team, step, (thread + i) % step.sharers, thread);
}

static void stand_by(struct mk_team *team, int thread) {
    for (int64_t end = 0;;) {
        await(&team->posted, end + 1, team->plan.spins);
        end = team->posted.value;
        if (end == closed) return;
        /* In the reverse of the order of writing: `first` shows if a later step got in between. */
        int sharers = team->sharers;
        int64_t first = team->first;
        if (first < end && thread < sharers)
            take_shares(team, (struct posting){first, end, sharers}, thread);
    }
}

static void note_wait(struct mk_team *team, double seconds) {
    if (seconds > least_stall(team->plan.size)) team->stalled += seconds;
}

void mk_team_step(struct mk_team *team, struct mk_step step) {
    struct posting posting = {team->posted.value, team->posted.value + step.units,
                              (int)mk_min(mk_min(step.threads, team->plan.threads), step.units)};
    team->task = step.task;
    team->context = step.context;
    atomic_store_explicit(&team->first, posting.first, memory_order_release);
    atomic_store_explicit(&team->sharers, posting.sharers, memory_order_release);
    raise_to(&team->posted, posting.end);
    double start = mk_seconds_now();
    take_shares(team, posting, 0);
    if (team->done.value == posting.end) return;
    double idle = mk_seconds_now();
    await(&team->done, posting.end, team->plan.spins);
    /* A thread that kept its CPU would not need much longer than this one did. */
    if (!step.may_block) note_wait(team, mk_seconds_now() - idle - (idle - start));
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
    double since; /* it has been at one of OpenMP's barriers */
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

double mk_team_run(struct mk_team_plan plan, mk_team_lead *lead, void *context) {
    struct cursor cursors[plan.threads];
    for (int i = 0; i < plan.threads; i++) atomic_init(&cursors[i].next, 0);
    struct mk_team team = {LEVEL_ZERO,         LEVEL_ZERO,   LEVEL_ZERO,
                           .cursors = cursors, .plan = plan, .float_mode = mk_get_float_mode()};
    struct leader leader = {lead, context, mk_seconds_now()};
    run_region(&team, &leader);
    note_wait(&team, mk_seconds_now() - leader.since);
    destroy(&team.posted);
    destroy(&team.done);
    destroy(&team.dismissed);
    return team.stalled;
}
