/* Timing calls so that weights come from memory: each takes the next layer and fresh input. */
#ifndef MK_CLI_BENCH_TIMING_H
#define MK_CLI_BENCH_TIMING_H

#include "base/error.h"

/* Tokens of deviation 1. `skew` is the share of their variance that all have in common. */
void fill_tokens(uint64_t *state, double skew, float *x, int64_t tokens, int64_t columns);

/* Sorts the values. */
double median(double *values, int64_t count);

struct timed_call {
    void *context;
    void (*prepare)(void *context); /* not timed */
    moekit_status (*run)(void *context, moekit_error *error);
};

/* The median time of as many calls as fit in `seconds`, and of one at least. */
moekit_status time_calls(const struct timed_call *call, double seconds, double *median_seconds,
                         moekit_error *error);

#endif
