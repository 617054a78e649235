#ifndef MK_CLI_DIFFERENCE_H
#define MK_CLI_DIFFERENCE_H

#include <math.h>
#include <stdint.h>

/* The relative L2 error of `got`. It is infinite if only one side is finite, and 0 if neither is.
 */
static inline double relative_error(const float *got, const float *want, int64_t count) {
    double gap = 0;
    double got_size = 0;
    double want_size = 0;
    for (int64_t i = 0; i < count; i++) {
        gap += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        got_size += (double)got[i] * got[i];
        want_size += (double)want[i] * want[i];
    }
    if (isfinite(gap)) return sqrt(gap / fmax(want_size, 1e-60));
    return isfinite(got_size) || isfinite(want_size) ? INFINITY : 0;
}

#endif
