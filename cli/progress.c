#include "progress.h"

#include "os/clock.h"
#include "os/process.h"
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

static const double quiet_seconds = 0.25;
static double next_time;
static bool shown;

static bool is_due(void) {
    double now = mk_seconds_now();
    if (next_time == 0) next_time = now + quiet_seconds;
    if (now < next_time) return false;
    next_time = now + quiet_seconds;
    return mk_is_terminal(stderr);
}

void progress_bar(const char *what, double fraction, const char *amounts) {
    static const char bar[] = "####################";
    static double first_time;
    static double first_fraction;
    if (first_time == 0) {
        first_time = mk_seconds_now();
        first_fraction = fraction;
    }
    if (!is_due() || fraction <= first_fraction) return;
    int width = sizeof bar - 1;
    double pace = (mk_seconds_now() - first_time) / (fraction - first_fraction);
    int64_t left = (int64_t)(pace * (1 - fraction));
    fprintf(stderr, "\r%s [%-*.*s] %3d%%  %s, %" PRId64 ":%02d left\033[K", what, width,
            (int)(fraction * width), bar, (int)(fraction * 100), amounts, left / 60,
            (int)(left % 60));
    shown = true;
}

void progress_show(const char *what, int64_t done, int64_t total) {
    if (!is_due()) return;
    fprintf(stderr, "\r%s: %" PRId64 " of %" PRId64 "\033[K", what, done, total);
    shown = true;
}

void progress_clear(void) {
    if (shown) fputs("\r\033[K", stderr);
    shown = false;
}
