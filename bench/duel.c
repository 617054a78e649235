#include "duel.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double turn_seconds = 0.15;

moekit_status take_turns(const struct timed_call *calls, int count, int rounds,
                         struct standing *standings, moekit_error *error) {
    double times[MOST_CONTENDERS][MOST_ROUNDS];
    double ratios[MOST_CONTENDERS][MOST_ROUNDS];
    for (int i = 0; i < count; i++)
        MK_TRY(time_calls(&calls[i], 0, &times[i][0], error)); /* warms up */
    for (int round = 0; round < rounds; round++)
        for (int i = 0; i < count; i++) {
            MK_TRY(time_calls(&calls[i], turn_seconds, &times[i][round], error));
            ratios[i][round] = times[i][round] / times[0][round];
        }
    for (int i = 0; i < count; i++)
        standings[i] = (struct standing){median(times[i], rounds), median(ratios[i], rounds)};
    return MOEKIT_OK;
}

struct short_text milliseconds(struct standing standing) {
    double value = standing.seconds * 1e3;
    struct short_text result;
    snprintf(result.text, sizeof result.text, "%.*f", (value < 10) + (value < 100), value);
    return result;
}

const char *next_item(const char *list) {
    const char *comma = strchr(list, ',');
    return comma ? comma + 1 : NULL;
}

int finish(moekit_status status, const moekit_error *error) {
    if (status == MOEKIT_OK) return EXIT_SUCCESS;
    fprintf(stderr, "%s\n", error->message);
    return EXIT_FAILURE;
}
