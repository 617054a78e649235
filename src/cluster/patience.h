#ifndef MK_CLUSTER_PATIENCE_H
#define MK_CLUSTER_PATIENCE_H

#include "os/process.h"
#include <math.h>

/* Passes the time between two looks for a message. MPI's own waits spin, which takes a CPU from the
 * very ranks and reader threads that are waited for. This yields at first, and later sleeps for a
 * small fraction of the seconds that have been `waited`. */
static inline void mk_pause(double waited) {
    static const double patience = 2e-3;
    static const double share = 1.0 / 64;
    static const double longest_nap = 1e-3;
    if (waited < patience) mk_yield();
    else mk_sleep(fmin(waited * share, longest_nap));
}

#endif
