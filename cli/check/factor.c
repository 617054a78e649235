#include "check/factor.h"

#include "base/numbers.h"
#include "bench/timing.h"

/* Rounding constants and sums to bf16 can bias a right engine by a few parts in a thousand. */
static const double least_bias = 0.01;

/* The least-squares factor of one row, and how far its noise could have moved that. */
static void fit_row(struct factor_model m, int64_t row, double *factor, double *uncertainty) {
    double got_scaled = 0;
    double got_got = 0;
    double scaled_scaled = 0;
    for (int64_t j = row * m.columns; j < (row + 1) * m.columns; j++) {
        double got = (double)m.got[j] - (m.rest ? m.rest[j] : 0);
        got_scaled += got * m.scaled[j];
        got_got += got * got;
        scaled_scaled += (double)m.scaled[j] * m.scaled[j];
    }
    *factor = got_scaled / scaled_scaled;
    double unexplained = fmax(0, got_got - *factor * got_scaled);
    *uncertainty = sqrt(unexplained / scaled_scaled / (double)m.columns);
}

struct factor fit_factor(struct factor_model model) {
    double factors[FITTED_ROWS];
    double uncertainties[FITTED_ROWS];
    int64_t taken = mk_min(model.rows, FITTED_ROWS);
    int64_t count = 0;
    for (int64_t i = 0; i < taken; i++) {
        fit_row(model, i * model.rows / taken, &factors[count], &uncertainties[count]);
        count += isfinite(factors[count]) != 0; /* not for padding or NaN */
    }
    if (!count) return (struct factor){NAN, false};
    double value = median(factors, count);
    for (int64_t i = 0; i < count; i++) factors[i] = fabs(factors[i] - value);
    double spread = fmax(median(factors, count), median(uncertainties, count));
    return (struct factor){value, fabs(value - 1) > fmax(least_bias, 3 * spread)};
}
