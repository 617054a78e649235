#include "signals.h"

#include "base/numbers.h"
#include <signal.h>

static const struct mk_atomic_file *watched;
static int watched_count;

static void end_by_signal(int number) {
    for (int i = 0; i < watched_count; i++) mk_atomic_file_discard(&watched[i]);
    raise(number);
}

void discard_on_signals(const struct mk_atomic_file *atomic_files, int count) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    watched = atomic_files;
    watched_count = count;
    struct sigaction once = {.sa_handler = end_by_signal, .sa_flags = SA_RESETHAND};
    for (int i = 0; i < MK_COUNT(endings); i++)
        if (signal(endings[i], SIG_IGN) != SIG_IGN) sigaction(endings[i], &once, NULL);
    signal(SIGXFSZ, SIG_IGN);
}
