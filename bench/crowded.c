/* Times a layer beside busy processes, and with more threads than CPUs. Prints a Markdown table.
 * The argument, if any, is the seconds of each turn. */
#include "base/numbers.h"
#include "bench/calls.h"
#include "duel.h"
#include "os/clock.h"
#include "threads/parallel.h"
#include <omp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 3, MOST_BUSY = 4 };

static const int64_t token_counts[] = {1, 32};

/* The first is what the others are compared with. 0 threads is the default. */
static const struct crowd {
    const char *name;
    int busy, threads;
} crowds[] = {
    {"quiet", 0, 0},
    {"1 busy process", 1, 0},
    {"2 busy processes", 2, 0},
    {"4 busy processes", MOST_BUSY, 0},
    {"8 threads", 0, 8},
    {"64 threads", 0, 64},
};

static struct calls calls;
static double turn_seconds = 1;
static int cpus;

static pid_t start_busy(void) {
    pid_t parent = getpid();
    pid_t child = fork();
    if (child) return child;
    while (getppid() == parent)
        for (volatile int i = 0; i < 1 << 20;) i = i + 1;
    _exit(0);
}

/* A mean, because a median would hide the stalls. */
static moekit_status time_mean(double *seconds, moekit_error *error) {
    double total = 0;
    int count = 0;
    for (; total < turn_seconds; count++) {
        calls_advance(&calls);
        double start = mk_seconds_now();
        MK_TRY(moekit_forward(calls_layer(&calls), calls.workspace, calls.x, NULL, calls.tokens,
                              calls.y, error));
        total += mk_seconds_now() - start;
    }
    *seconds = total / count;
    return MOEKIT_OK;
}

static moekit_status time_in(const struct crowd *crowd, double *seconds, moekit_error *error) {
    MK_TRY(moekit_workspace_set_threads(calls.workspace, crowd->threads, error));
    pid_t busy[MOST_BUSY];
    int started = 0;
    while (started < crowd->busy && (busy[started] = start_busy()) > 0) started++;
    moekit_status status = started == crowd->busy
                               ? time_mean(seconds, error)
                               : mk_fail_memory(error, "starting a busy process");
    for (int i = 0; i < started; i++) {
        kill(busy[i], SIGKILL);
        waitpid(busy[i], NULL, 0);
    }
    return status;
}

struct turn {
    const struct crowd *crowd;
    double *seconds;
    moekit_error *error;
    moekit_status status;
};

static void *take_turn(void *context) {
    struct turn *turn = context;
    turn->status = time_in(turn->crowd, turn->seconds, turn->error);
    return NULL;
}

/* A new caller knows nothing of the turn before, so the time includes adapting. */
static moekit_status on_new_thread(struct turn turn) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, take_turn, &turn))
        return mk_fail_memory(turn.error, "a thread");
    pthread_join(thread, NULL);
    return turn.status;
}

static moekit_status print_table(int64_t tokens, moekit_error *error) {
    double times[MK_COUNT(crowds)][ROUNDS];
    double ratios[MK_COUNT(crowds)][ROUNDS];
    MK_TRY(calls_set_tokens(&calls, tokens, error));
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < MK_COUNT(crowds); i++) {
            MK_TRY(on_new_thread((struct turn){&crowds[i], &times[i][round], error, MOEKIT_OK}));
            double share = (double)cpus / (cpus + crowds[i].busy);
            ratios[i][round] = times[i][round] / (times[0][round] / share);
        }
    printf("\n| %" PRId64 " at a time | ms | over its fair share's |\n|---|---|---|\n", tokens);
    for (int i = 0; i < MK_COUNT(crowds); i++) {
        struct standing standing = {median(times[i], ROUNDS), median(ratios[i], ROUNDS)};
        printf("| %s | %s | %.2f |\n", crowds[i].name, milliseconds(standing).text, standing.ratio);
    }
    return MOEKIT_OK;
}

static moekit_status run(moekit_error *error) {
    struct arguments arguments = {.flags[FLAG_PRESET] = "qwen3-30b-a3b",
                                  .options = moekit_default_options(),
                                  .processes = &single_process};
    MK_TRY(calls_open(&calls, &arguments, error));
    omp_pause_resource_all(omp_pause_soft); /* OpenMP spins less while idle workers exist */
    cpus = mk_default_threads();
    printf("%s's shape, %d CPUs\n", arguments.flags[FLAG_PRESET], cpus);
    for (int i = 0; i < MK_COUNT(token_counts); i++) MK_TRY(print_table(token_counts[i], error));
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    if (argc > 1) turn_seconds = fmax(0.01, strtod(argv[1], NULL));
    moekit_error error;
    moekit_status status = run(&error);
    calls_close(&calls);
    return finish(status, &error);
}
