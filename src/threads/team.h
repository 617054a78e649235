/* The threads of one OpenMP region. The first runs the caller's code and posts parallel loops,
 * which the others wait for. A loop ends as soon as its units are done, whichever threads did them,
 * so it does not wait for a thread that is late. */
#ifndef MK_THREADS_TEAM_H
#define MK_THREADS_TEAM_H

#include "threads/parallel.h"

struct mk_team;

struct mk_team_plan {
    int size;    /* threads in the region */
    int threads; /* how many of them work */
    bool parks;  /* the others sleep, where OpenMP would leave them spinning */
    bool spins;  /* a waiting thread spins for a moment before it sleeps */
};

typedef void mk_team_lead(struct mk_team *team, void *context);

/* Runs `lead` on the calling thread. Returns the seconds that it lost to threads that were not
 * running. */
double mk_team_run(struct mk_team_plan plan, mk_team_lead *lead, void *context);

struct mk_parallel_loop {
    int threads; /* at most */
    int64_t units;
    mk_task *task;
    const void *context;
    bool may_block; /* tasks may wait for I/O, so a slow thread is not a stall */
};

void mk_team_loop(struct mk_team *team, struct mk_parallel_loop loop);

/* Returns the range of units that a thread starts on. The thread takes half of what is left of it
 * at a time, so that it reads long runs of memory while idle threads can still steal the end. */
static inline struct mk_range mk_initial_range(int64_t units, int threads, int thread) {
    int64_t each = units / threads;
    int64_t more = units % threads;
    int64_t begin = each * thread + (thread < more ? thread : more);
    return (struct mk_range){begin, begin + each + (thread < more), thread};
}

#endif
