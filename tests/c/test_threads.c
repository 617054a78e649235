/* Parallel loops on real threads, and the backoff on a simulated machine. It runs once with exactly
 * the threads that it asks for, and once as users do. */
#include "os/system.h"
#include "support.h"
#include "threads/backoff.h"
#include "threads/team.h"
#include <fenv.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { MOST_UNITS = 300, LOOPS = 200 };

struct tally {
    int threads;
    int *visits; /* not atomic, so that ThreadSanitizer checks the loops' order */
    _Atomic int *strays;
};

static void visit(const void *context, struct mk_range range) {
    const struct tally *tally = context;
    *tally->strays += range.thread >= tally->threads || range.begin >= range.end;
    for (int64_t unit = range.begin; unit < range.end; unit++) tally->visits[unit]++;
    if (range.begin % 16 == 0) sched_yield(); /* so that some come late */
}

struct trial {
    uint64_t seed;
    int threads;
    _Atomic int faults;
};

static moekit_status run_random_loops(void *context, moekit_error *error) {
    struct trial *trial = context;
    for (int loop = 0; loop < LOOPS; loop++) {
        int visits[MOST_UNITS] = {0};
        int64_t units = (int64_t)(mk_random_bits(&trial->seed) % (loop % 2 ? MOST_UNITS : 8));
        int threads = 1 + (int)(mk_random_bits(&trial->seed) % (trial->threads + 2));
        mk_parallel(threads, units, visit, &(struct tally){threads, visits, &trial->faults});
        for (int unit = 0; unit < MOST_UNITS; unit++)
            trial->faults += visits[unit] != (unit < units);
    }
    return MOEKIT_OK;
}

static void *run_trial(void *context) {
    struct trial *trial = context;
    if (trial->threads < 4) run_random_loops(trial, NULL);
    mk_parallel_region(trial->threads, run_random_loops, trial, NULL);
    return NULL;
}

static void concurrent_callers_do_each_unit_once(void **state) {
    struct trial trials[] = {{1, .threads = 2}, {2, .threads = 3}, {3, .threads = 17}};
    pthread_t callers[MK_COUNT(trials)];
    for (int i = 0; i < MK_COUNT(trials); i++)
        assert_int_equal(pthread_create(&callers[i], NULL, run_trial, &trials[i]), 0);
    for (int i = 0; i < MK_COUNT(trials); i++) pthread_join(callers[i], NULL);
    for (int i = 0; i < MK_COUNT(trials); i++) assert_int_equal(trials[i].faults, 0);
}

static void run_inner_loops(const void *context, struct mk_range range) {
    for (int64_t i = range.begin; i < range.end; i++) run_trial((struct trial *)context + i);
}

static void a_task_may_have_loops_of_its_own(void **state) {
    struct trial trials[] = {{1, .threads = 2}, {2, .threads = 2}, {3, .threads = 2}};
    mk_parallel(2, MK_COUNT(trials), run_inner_loops, trials);
    for (int i = 0; i < MK_COUNT(trials); i++) assert_int_equal(trials[i].faults, 0);
}

struct meeting {
    int expected;
    _Atomic int arrived, rounding_up;
};

/* Returns only once that many threads are in it at the same time. */
static void meet(const void *context, struct mk_range range) {
    struct meeting *meeting = (struct meeting *)context;
    volatile float tiny = 1e-20F;
    meeting->rounding_up += 1 + tiny > 1;
    for (meeting->arrived++; meeting->arrived < meeting->expected;) sched_yield();
}

static bool is_exact(void) {
    const char *dynamic = getenv("OMP_DYNAMIC");
    return dynamic && !strcmp(dynamic, "false");
}

static void exact_threads_all_run_and_round_as_the_caller(void **state) {
    if (!is_exact()) skip();
    for (int up = 0; up < 2; up++) {
        struct meeting meeting = {.expected = 9};
        fesetround(up ? FE_UPWARD : FE_TONEAREST);
        mk_parallel(meeting.expected, meeting.expected, meet, &meeting);
        fesetround(FE_TONEAREST);
        assert_int_equal(meeting.rounding_up, up * meeting.expected);
    }
}

struct crowd {
    int asked, hosts; /* threads */
    _Atomic int size, last_worker;
};

static void look_around(const void *context, struct mk_range range) {
    struct crowd *crowd = (struct crowd *)context;
    crowd->size = omp_get_num_threads();
    if (range.thread > crowd->last_worker) crowd->last_worker = range.thread;
    sched_yield();
}

/* A new caller has met no stalls yet. */
static void *call_in_crowd(void *context) {
    struct crowd *crowd = context;
    omp_set_num_threads(crowd->hosts);
    mk_parallel(crowd->asked, MOST_UNITS, look_around, crowd);
    return NULL;
}

static void no_more_work_than_there_are_cpus_and_a_host_keeps_its_workers(void **state) {
    int cpus = (int)mk_min(mk_allowed_cpus(), mk_cpu_quota(""));
    if (is_exact() || cpus == 1) skip();
    struct crowd crowds[] = {{cpus + 8, .hosts = 1}, {cpus + 8, .hosts = cpus + 8}};
    for (int i = 0; i < MK_COUNT(crowds); i++) {
        pthread_t caller;
        assert_int_equal(pthread_create(&caller, NULL, call_in_crowd, &crowds[i]), 0);
        pthread_join(caller, NULL);
        assert_true(crowds[i].last_worker < cpus);
        assert_int_equal(crowds[i].size, mk_max(cpus, crowds[i].hosts));
    }
}

/* A call takes 6.4 ms of CPU time, and stalls for `stall` with more than `free` threads. */
struct machine {
    int free;
    double stall;
    bool pinned;
    struct mk_backoff backoff;
    double now;
    int threads; /* of the last call */
};

/* Returns the mean time of a call. */
static double run_for(struct machine *machine, double seconds) {
    int calls = 0;
    for (double end = machine->now + seconds; machine->now < end; calls++) {
        int threads = machine->threads = mk_backoff_threads(&machine->backoff, 64, machine->now);
        double stalled = threads > machine->free ? machine->stall : 0;
        double began = machine->now;
        machine->now += 6.4e-3 / threads + stalled;
        mk_backoff_update(
            &machine->backoff,
            (struct mk_region_stats){threads, 64, machine->pinned, began, machine->now, stalled});
    }
    return seconds / calls;
}

static void the_backoff_finds_the_free_cpus_and_recovers(void **state) {
    const int frees[] = {63, 40, 7, 1};
    for (int i = 0; i < MK_COUNT(frees); i++) {
        struct machine machine = {frees[i], .stall = 4e-3};
        run_for(&machine, 1);
        assert_true(run_for(&machine, 10) < 1.4 * 6.4e-3 / frees[i]);
        machine.free = 64;
        run_for(&machine, 3);
        assert_int_equal(machine.threads, 64);
    }
}

static void rare_stalls_change_nothing(void **state) {
    struct machine machine = {.stall = 1};
    for (int i = 0; i < 20; i++) {
        machine.free = 0;
        run_for(&machine, 1e-6);
        machine.free = 64;
        run_for(&machine, 0.03);
        assert_int_equal(machine.threads, 64);
    }
}

static void pinned_threads_do_not_shrink_in_vain(void **state) {
    struct machine machine = {.free = 2, .stall = 0.1e-3, .pinned = true};
    assert_true(run_for(&machine, 10) < 1.5 * (6.4e-3 / 64 + machine.stall));
}

int main(int argc, char **argv) {
    /* Set this late, it is read by moekit but not by OpenMP, which would follow the load. */
    if (argc > 1) putenv("OMP_DYNAMIC=true");
    const struct CMUnitTest tests[] = {
        TEST(concurrent_callers_do_each_unit_once),
        TEST(a_task_may_have_loops_of_its_own),
        TEST(exact_threads_all_run_and_round_as_the_caller),
        TEST(no_more_work_than_there_are_cpus_and_a_host_keeps_its_workers),
        TEST(the_backoff_finds_the_free_cpus_and_recovers),
        TEST(rare_stalls_change_nothing),
        TEST(pinned_threads_do_not_shrink_in_vain),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
