#include "signals.h"

#include "os/process.h"
#include <signal.h>
#include <stdatomic.h>

static const struct mk_atomic_file *watched;
static int watched_count;

static void end_by_signal(int number) {
    for (int i = 0; i < watched_count; i++) mk_atomic_file_discard(&watched[i]);
    raise(number);
}

void discard_on_signals(const struct mk_atomic_file *atomic_files, int count) {
    watched = atomic_files;
    watched_count = count;
    mk_on_stop_signal(end_by_signal);
    mk_on_broken_pipe(end_by_signal);
}

static atomic_int deferred;

static void defer(int number) { deferred = number; }

void defer_stop_signals(void) { mk_on_stop_signal(defer); }

int deferred_signal(void) { return deferred; }
