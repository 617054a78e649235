#include "threads/backoff.h"

#include "base/numbers.h"

/* Each stall counts for at most `longest_stall`, so that one alone never shrinks the team. It may
 * have been a pause of the whole machine. */
static const double longest_stall = 8e-3, most_debt = 12e-3;
static const double min_retry_delay = 0.05, max_retry_delay = 1;

static int smaller(int threads) { return threads * 3 / 4; }
static int larger(int threads) { return (int)mk_ceil_div((int64_t)threads * 4, 3); }

int mk_backoff_threads(struct mk_backoff *backoff, int most, double now) {
    if (backoff->limit && now - backoff->changed >= backoff->retry_delay) {
        if (backoff->on_trial) backoff->retry_delay = min_retry_delay;
        backoff->on_trial = backoff->limit < most;
        backoff->limit = backoff->on_trial ? larger(backoff->limit) : 0;
        backoff->debt = backoff->on_trial ? most_debt - longest_stall / 2 : 0;
        backoff->changed = now;
    }
    return backoff->limit ? (int)mk_min(backoff->limit, most) : most;
}

void mk_backoff_update(struct mk_backoff *backoff, struct mk_region_stats stats) {
    if (stats.threads == 1) return;
    /* Stalls are tolerated as long as they cost less than a smaller team would. Pinned threads
     * cannot move to the CPUs that shrinking frees, so for them it may not help at all. Their
     * tolerance therefore grows as the team shrinks, which stops it early. */
    int fewer = smaller(stats.threads);
    double tolerated = stats.pinned ? 1 - (double)fewer / stats.most : 0.25;
    double useful = stats.ended - stats.began - stats.stalled;
    double stalled = fmin(stats.stalled, longest_stall);
    backoff->debt = fmax(0, backoff->debt + stalled - useful * tolerated / (1 - tolerated));
    if (backoff->debt < most_debt) return;
    double retry_delay = backoff->on_trial ? 2 * backoff->retry_delay
                         : backoff->limit  ? backoff->retry_delay
                                           : 0;
    *backoff = (struct mk_backoff){.limit = fewer,
                                   .changed = stats.ended,
                                   .retry_delay =
                                       fmin(fmax(retry_delay, min_retry_delay), max_retry_delay)};
}
