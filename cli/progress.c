#include "progress.h"

#include "os/clock.h"
#include "os/process.h"
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

static const double quiet_seconds = 0.25;
static double next_time;
static bool shown;

void progress_show(const char *what, int64_t done, int64_t total) {
    double now = mk_seconds_now();
    if (next_time == 0) next_time = now + quiet_seconds;
    if (now < next_time) return;
    next_time = now + quiet_seconds;
    if (!mk_is_terminal(stderr)) return;
    fprintf(stderr, "\r%s: %" PRId64 " of %" PRId64 "\033[K", what, done, total);
    shown = true;
}

void progress_clear(void) {
    if (shown) fputs("\r\033[K", stderr);
    shown = false;
}
