/* How many threads are worth using just now.
 *
 * OpenMP's barriers wait for every thread, spinning. A thread that has lost its CPU therefore costs
 * the whole team a time slice, which is many short calls. A team that stalls so is made smaller,
 * and grows again on trial, ever less often while the trials fail. */
#ifndef MK_BASE_PACE_H
#define MK_BASE_PACE_H

#include <stdbool.h>

/* All zeros at first. Times are in seconds. */
struct mk_pace {
    int limit;       /* 0 while there is none */
    bool on_trial;   /* the limit last went up */
    double debt;     /* stalls beyond what is tolerated */
    double changed;  /* when the limit last did */
    double patience; /* from then to the next trial */
};

/* What a team's time together showed. */
struct mk_outing {
    int threads, most; /* that worked, and that would on a quiet machine */
    bool pinned;       /* each to its CPU */
    double began, ended, stalled;
};

int mk_pace_threads(struct mk_pace *pace, int most, double now);
void mk_pace_learn(struct mk_pace *pace, struct mk_outing outing);

#endif
