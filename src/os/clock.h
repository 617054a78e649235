#ifndef MK_OS_CLOCK_H
#define MK_OS_CLOCK_H

#include <time.h>

static inline double mk_seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
