#include "cache/split.h"

#include "base/numbers.h"
#include <stdlib.h>

/* An expert's weights must be read whatever its tokens. These are about the numbers of tokens whose
 * arithmetic takes as long as that reading does. */
static const double balance_tokens[MK_WORKERS] = {[MK_DEVICE] = 64, [MK_CPU] = 8};

double mk_expert_work(enum mk_worker worker, int64_t tokens) {
    if (worker == MK_BUS) return 1;
    return (balance_tokens[worker] + (double)tokens) / (balance_tokens[worker] + 1);
}

struct mk_rates mk_rates_for(int64_t expert_bytes, const double bytes_per_second[MK_WORKERS]) {
    struct mk_rates rates;
    for (int worker = 0; worker < MK_WORKERS; worker++)
        rates.seconds[worker] = (double)expert_bytes / bytes_per_second[worker];
    return rates;
}

void mk_rates_update(struct mk_rates *rates, enum mk_worker worker, double work, double seconds) {
    double *rate = &rates->seconds[worker];
    if (work > 0 && seconds > 0) {
        /* A geometric average soon forgets a call that was many times too slow, such as the first,
         * which packs the experts. */
        *rate *= pow(seconds / work / *rate, 0.25);
    } else {
        /* A worker that gets nothing is never measured, so it is thought a little faster each time,
         * until it is tried again. */
        *rate = fmax(*rate * 0.99, 1e-9);
    }
}

static int most_tokens_first(const void *a, const void *b) {
    const struct mk_demand *first = a;
    const struct mk_demand *second = b;
    if (first->tokens != second->tokens) return first->tokens > second->tokens ? -1 : 1;
    return first->expert < second->expert ? -1 : 1;
}

void mk_sort_by_tokens(struct mk_demand *demands, int64_t count) {
    qsort(demands, count, sizeof *demands, most_tokens_first);
}

static double seconds_for(const struct mk_rates *rates, const double work[MK_WORKERS]) {
    double longest = 0;
    for (int worker = 0; worker < MK_WORKERS; worker++)
        longest = fmax(longest, work[worker] * rates->seconds[worker]);
    return longest;
}

struct mk_split mk_split_misses(const struct mk_rates *rates, double resident_work,
                                const struct mk_demand *misses, int64_t count) {
    double work[MK_WORKERS] = {[MK_DEVICE] = resident_work};
    for (int64_t i = 0; i < count; i++) work[MK_CPU] += mk_expert_work(MK_CPU, misses[i].tokens);
    struct mk_split best = {0, seconds_for(rates, work)};
    for (int64_t i = 0; i < count; i++) {
        for (int worker = 0; worker < MK_WORKERS; worker++)
            work[worker] += (worker == MK_CPU ? -1 : 1) * mk_expert_work(worker, misses[i].tokens);
        double seconds = seconds_for(rates, work);
        if (seconds < best.seconds) best = (struct mk_split){i + 1, seconds};
    }
    return best;
}
