/* Chooses how many threads are worth using on a busy machine.
 *
 * OpenMP's barriers spin until every thread arrives. A thread that has lost its CPU therefore costs
 * the whole team a time slice, which is as long as many short calls. A team that stalls like this
 * is made smaller. It tries to grow again after a delay, which doubles each time that the trial
 * fails. */
#ifndef MK_THREADS_BACKOFF_H
#define MK_THREADS_BACKOFF_H

#include <stdbool.h>

/* This starts as zeros. Times are in seconds. */
struct mk_backoff {
    int limit;          /* the most threads to use; 0 while there is no limit */
    bool on_trial;      /* the last change raised the limit */
    double debt;        /* stalled time beyond what is tolerated */
    double changed;     /* when the limit last changed */
    double retry_delay; /* from that change to the next trial */
};

/* What was measured in one parallel region. */
struct mk_region_stats {
    int threads, most; /* how many worked, and how many would on a quiet machine */
    bool pinned;       /* each thread is bound to its CPU */
    double began, ended, stalled;
};

int mk_backoff_threads(struct mk_backoff *backoff, int most, double now);
void mk_backoff_update(struct mk_backoff *backoff, struct mk_region_stats stats);

#endif
