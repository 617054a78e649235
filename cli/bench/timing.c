#include "bench/timing.h"

#include "bench/synthetic.h"
#include "os/clock.h"
#include <math.h>
#include <stdlib.h>

void fill_tokens(uint64_t *state, double skew, float *x, int64_t tokens, int64_t columns) {
    fill_random(state, (float)sqrt(1 - skew), x, tokens * columns);
    uint64_t common_state = 0;
    for (int64_t i = 0; skew > 0 && i < columns; i++) {
        float common = 0;
        fill_random(&common_state, (float)sqrt(skew), &common, 1);
        for (int64_t t = 0; t < tokens; t++) x[t * columns + i] += common;
    }
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, int64_t count) {
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

moekit_status time_calls(const struct timed_call *call, double seconds, double *median_seconds,
                         moekit_error *error) {
    enum { MOST_CALLS = 1 << 16 };
    static double times[MOST_CALLS];
    int64_t count = 0;
    double end = mk_seconds_now() + seconds;
    do {
        call->prepare(call->context);
        double start = mk_seconds_now();
        MK_TRY(call->run(call->context, error));
        times[count++] = mk_seconds_now() - start;
    } while (count < MOST_CALLS && mk_seconds_now() < end);
    *median_seconds = median(times, count);
    return MOEKIT_OK;
}
