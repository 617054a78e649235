#include "progress.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static const double quiet_seconds = 0.25;
static double next_time;
static bool shown;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void progress_show(const char *what, int64_t done, int64_t total) {
    double now = seconds_now();
    if (next_time == 0) next_time = now + quiet_seconds;
    if (now < next_time) return;
    next_time = now + quiet_seconds;
    if (!isatty(STDERR_FILENO)) return;
    fprintf(stderr, "\r%s: %" PRId64 " of %" PRId64 "\033[K", what, done, total);
    shown = true;
}

void progress_clear(void) {
    if (shown) fputs("\r\033[K", stderr);
    shown = false;
}
