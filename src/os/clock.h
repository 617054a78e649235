#ifndef MK_OS_CLOCK_H
#define MK_OS_CLOCK_H

/* Returns the seconds since some moment in the past, on a clock that nobody can set. */
double mk_seconds_now(void);

#endif
