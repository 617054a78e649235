/* Finds a constant factor between two arrays, even one that is no larger than their noise. Noise
 * points in all directions, so it hardly moves a row's projection; a factor moves them all alike.
 */
#ifndef MK_CLI_CHECK_FACTOR_H
#define MK_CLI_CHECK_FACTOR_H

#include <stdbool.h>
#include <stdint.h>

enum { FITTED_ROWS = 255 };

/* The model is got = factor * scaled + rest. Each is [rows, columns], and `rest` may be NULL. */
struct factor_model {
    const float *got, *scaled, *rest;
    int64_t rows, columns;
};

struct factor {
    double value;    /* the median of the rows' own; NaN if no row has one */
    bool stands_out; /* it is further from 1 than rounding, or chance, would put it */
};

/* Of many rows it takes FITTED_ROWS, evenly spread. */
struct factor fit_factor(struct factor_model model);

#endif
