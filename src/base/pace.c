#include "base/pace.h"

#include "base/numbers.h"

/* One stall, however long, is no reason to shrink: the whole machine may have paused. */
static const double longest_stall = 8e-3, most_debt = 12e-3;
static const double least_patience = 0.05, most_patience = 1;

static int smaller(int threads) { return threads * 3 / 4; }
static int larger(int threads) { return (int)mk_ceil_div((int64_t)threads * 4, 3); }

int mk_pace_threads(struct mk_pace *pace, int most, double now) {
    if (pace->limit && now - pace->changed >= pace->patience) {
        if (pace->on_trial) pace->patience = least_patience;
        pace->on_trial = pace->limit < most;
        pace->limit = pace->on_trial ? larger(pace->limit) : 0;
        pace->debt = pace->on_trial ? most_debt - longest_stall / 2 : 0;
        pace->changed = now;
    }
    return pace->limit ? (int)mk_min(pace->limit, most) : most;
}

void mk_pace_learn(struct mk_pace *pace, struct mk_outing outing) {
    if (outing.threads == 1) return;
    /* Shrinking must cost less than the stalls do. Pinned threads cannot move to the CPUs that it
     * frees, so it may not help at all, and must then stop before it does much harm. */
    int fewer = smaller(outing.threads);
    double tolerated = outing.pinned ? 1 - (double)fewer / outing.most : 0.25;
    double useful = outing.ended - outing.began - outing.stalled;
    double stalled = fmin(outing.stalled, longest_stall);
    pace->debt = fmax(0, pace->debt + stalled - useful * tolerated / (1 - tolerated));
    if (pace->debt < most_debt) return;
    double patience = pace->on_trial ? 2 * pace->patience : pace->limit ? pace->patience : 0;
    *pace = (struct mk_pace){.limit = fewer,
                             .changed = outing.ended,
                             .patience = fmin(fmax(patience, least_patience), most_patience)};
}
