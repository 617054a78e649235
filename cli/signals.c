#include "signals.h"

#include "base/numbers.h"
#include <signal.h>
#include <stdatomic.h>

/* The handler runs once, so a second signal ends the program. A signal that is ignored, as under
 * nohup, stays so. */
static void handle_once(int number, void (*handler)(int number)) {
    struct sigaction once = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct sigaction before;
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(number, &once, NULL);
}

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};

static const struct mk_atomic_file *watched;
static int watched_count;

static void end_by_signal(int number) {
    for (int i = 0; i < watched_count; i++) mk_atomic_file_discard(&watched[i]);
    raise(number);
}

void discard_on_signals(const struct mk_atomic_file *atomic_files, int count) {
    watched = atomic_files;
    watched_count = count;
    for (int i = 0; i < MK_COUNT(stop_signals); i++) handle_once(stop_signals[i], end_by_signal);
    handle_once(SIGPIPE, end_by_signal);
    signal(SIGXFSZ, SIG_IGN);
}

static atomic_int deferred;

static void defer(int number) { deferred = number; }

void defer_stop_signals(void) {
    for (int i = 0; i < MK_COUNT(stop_signals); i++) handle_once(stop_signals[i], defer);
}

int deferred_signal(void) { return deferred; }
