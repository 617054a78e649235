#include "threads/parallel.h"

#include "base/numbers.h"
#include "os/clock.h"
#include "os/system.h"
#include "threads/backoff.h"
#include "threads/team.h"
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

static _Atomic int usable_cpus; /* by all of the process's threads together */

/* The count is refreshed once a second, because reading the system's files takes longer than a
 * small call does. */
static int survey_cpus(void) {
    static _Atomic int64_t surveyed_second;
    int64_t second = (int64_t)mk_seconds_now();
    if (atomic_exchange(&surveyed_second, second) != second || !usable_cpus)
        usable_cpus = (int)mk_min(mk_allowed_cpus(), mk_cpu_quota(""));
    return usable_cpus;
}

int mk_default_threads(void) {
    int64_t by_openmp = mk_min(omp_get_max_threads(), omp_get_num_procs());
    return (int)mk_min(mk_min(by_openmp, survey_cpus()), MOEKIT_MAX_THREADS);
}

static struct { bool exact, passive; } process;

static bool is_set_to(const char *name, const char *value) {
    const char *text = getenv(name);
    return text && !strcasecmp(text, value);
}

static void set_up(void) {
    process.exact = is_set_to("OMP_DYNAMIC", "false");
    process.passive = is_set_to("OMP_WAIT_POLICY", "passive");
    survey_cpus();
}

/* OpenMP keeps separate workers for each calling thread, so each has its own backoff too. */
static _Thread_local struct {
    struct mk_backoff backoff;
    bool in_region;
    struct mk_team *team; /* NULL if it works alone, as it does within a task */
} caller;

static struct mk_team_plan plan_team(int asked, struct mk_region_stats *stats) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    int cpus = usable_cpus;
    stats->most = (int)mk_min(asked, cpus);
    stats->pinned = omp_get_proc_bind() != omp_proc_bind_false;
    stats->began = mk_seconds_now();
    int threads =
        process.exact ? asked : mk_backoff_threads(&caller.backoff, stats->most, stats->began);
    stats->threads = threads;
    /* GCC's OpenMP ends the workers that a region leaves out. A host that uses more threads than
     * there are CPUs would have to start them again after every call. Including them in the region,
     * idle, costs less. */
    int hosts = (int)mk_min(asked, omp_get_max_threads());
    int size = threads == stats->most ? (int)mk_max(threads, hosts) : threads;
    /* Idle workers would spin and use up a CPU quota, so they are put to sleep. That is not needed
     * if OpenMP sees more threads than CPUs, because it then stops spinning by itself. */
    bool parks = size > threads && size <= omp_get_num_procs();
    return (struct mk_team_plan){size, threads, parks,
                                 .spins = !process.passive && threads <= cpus};
}

struct region {
    mk_body *body;
    void *context;
    moekit_error *error;
    moekit_status status;
};

static void lead(struct mk_team *team, void *context) {
    struct region *region = context;
    caller.in_region = true;
    caller.team = team;
    region->status = region->body(region->context, region->error);
    caller.in_region = false;
    caller.team = NULL;
}

moekit_status mk_parallel_region(int threads, mk_body *body, void *context, moekit_error *error) {
    if (threads == 1 || caller.in_region) return body(context, error);
    struct region region = {body, context, error, MOEKIT_OK};
    struct mk_region_stats stats;
    struct mk_team_plan plan = plan_team(threads, &stats);
    if (plan.threads == 1) {
        lead(NULL, &region);
        return region.status;
    }
    stats.stalled = mk_team_run(plan, lead, &region);
    stats.ended = mk_seconds_now();
    if (!process.exact) mk_backoff_update(&caller.backoff, stats);
    return region.status;
}

static _Thread_local struct task_set_up { void (*begin)(void), (*end)(void); } task_set_up;

void mk_set_up_task(void (*begin)(void), void (*end)(void)) {
    if (task_set_up.begin == begin) return;
    if (task_set_up.end) task_set_up.end();
    task_set_up = (struct task_set_up){begin, end};
    if (begin) begin();
}

static void run_task(const void *context, struct mk_range range) {
    const struct mk_parallel_loop *loop = context;
    loop->task(loop->context, range);
    mk_set_up_task(NULL, NULL);
}

static moekit_status distribute_loop(void *context, moekit_error *error) {
    (void)error;
    const struct mk_parallel_loop *loop = context;
    struct mk_team *team = caller.team;
    caller.team = NULL;
    if (team) mk_team_loop(team, *loop);
    else loop->task(loop->context, (struct mk_range){0, loop->units, 0});
    caller.team = team;
    return MOEKIT_OK;
}

static void run_loop(struct mk_parallel_loop given) {
    if (given.units <= 0) return;
    struct mk_parallel_loop loop = given;
    loop.task = run_task;
    loop.context = &given;
    if (loop.threads == 1 || loop.units == 1) run_task(&given, (struct mk_range){0, loop.units, 0});
    else mk_parallel_region(loop.threads, distribute_loop, &loop, NULL);
}

void mk_parallel(int threads, int64_t units, mk_task *task, const void *context) {
    run_loop((struct mk_parallel_loop){threads, units, task, context, .may_block = false});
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
    struct attempt attempt = {task, context, &failure};
    run_loop((struct mk_parallel_loop){threads, units, run_attempt, &attempt, .may_block = true});
    if (failure.error.status != MOEKIT_OK && error) *error = failure.error;
    return failure.error.status;
}
