/* Contenders take turns, because a machine's speed drifts: only ratios within a round count. */
#ifndef MK_BENCH_DUEL_H
#define MK_BENCH_DUEL_H

#include "bench/timing.h"
#include "summary.h"

enum { MOST_CONTENDERS = 16, USUAL_ROUNDS = 7, MOST_ROUNDS = 25 };

struct standing {
    double seconds; /* a call; the median of the rounds */
    double ratio;   /* the median, over the rounds, of this one's time over the first one's */
};

moekit_status take_turns(const struct timed_call *calls, int count, int rounds,
                         struct standing *standings, moekit_error *error);

/* To three digits. */
struct short_text milliseconds(struct standing standing);

/* Steps through a list with commas. NULL after its last item. */
const char *next_item(const char *list);

/* Prints a failure, and returns the program's exit status. */
int finish(moekit_status status, const moekit_error *error);

#endif
