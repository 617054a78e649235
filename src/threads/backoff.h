/* How many threads are worth using just now.
 *
 * OpenMP's barriers wait for every thread, spinning. A thread that has lost its CPU therefore costs
 * the whole team a time slice, which is many short calls. A team that stalls so is made smaller,
 * and grows again on trial, ever less often while the trials fail. */
#ifndef MK_THREADS_BACKOFF_H
#define MK_THREADS_BACKOFF_H

#include <stdbool.h>

/* All zeros at first. Times are in seconds. */
struct mk_backoff {
    int limit;          /* 0 while there is none */
    bool on_trial;      /* the limit last went up */
    double debt;        /* stalls beyond what is tolerated */
    double changed;     /* when the limit last did */
    double retry_delay; /* from then to the next trial */
};

/* What a team's time together showed. */
struct mk_region_stats {
    int threads, most; /* that worked, and that would on a quiet machine */
    bool pinned;       /* each to its CPU */
    double began, ended, stalled;
};

int mk_backoff_threads(struct mk_backoff *backoff, int most, double now);
void mk_backoff_update(struct mk_backoff *backoff, struct mk_region_stats stats);

#endif
