/* `bench` for layers in a cache, where misses make the mean call matter and not the median. */
#ifndef MK_CLI_BENCH_STREAMING_H
#define MK_CLI_BENCH_STREAMING_H

#include "bench/calls.h"

/* Prints a row for each token count of the plan, or one for the trace of --replay. */
moekit_status time_streaming(struct calls *calls, const struct arguments *arguments,
                             double verified_error, moekit_error *error);

#endif
