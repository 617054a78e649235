#include "report/ranking.h"

#include "base/numbers.h"
#include <stdlib.h>

enum { MOST_COUNTED_PICKS = 1 << 24 };

/* LFU counts the tokens that have picked an expert so far, also while it was out of memory. */
static void key_by_picks(const struct workload *workload, int32_t *picks, int32_t *keys) {
    for (const struct step *step = workload->steps; step < workload->steps + workload->step_count;
         step++)
        for (int32_t i = step->begin; i < step->end; i++) {
            int32_t *count = &picks[workload_expert(workload, step, i)];
            *count += workload->demands[i].tokens;
            keys[i] = *count = (int32_t)mk_min(*count, MOST_COUNTED_PICKS);
        }
}

/* Belady's rule. The key is the next request's distance from the end, or 0 if there is none. */
static void key_by_next_request(const struct workload *workload, int32_t *nexts, int32_t *keys) {
    for (int64_t s = workload->step_count - 1; s >= 0; s--) {
        const struct step *step = &workload->steps[s];
        for (int32_t i = step->begin; i < step->end; i++) {
            int32_t *next = &nexts[workload_expert(workload, step, i)];
            keys[i] = *next;
            *next = (int32_t)workload->demand_count - i;
        }
    }
}

/* Turns keys into ranks by a counting sort. Of equal keys the older is lower, so that no keys at
 * all give LRU. */
static moekit_status rank_keys(struct ranking *ranking, const struct workload *workload,
                               moekit_error *error) {
    int32_t *keys = ranking->ranks;
    int64_t largest = 0;
    for (int64_t i = 0; i < workload->demand_count; i++) largest = mk_max(largest, keys[i]);
    int32_t *starts = calloc(largest + 2, sizeof *starts);
    if (!starts) return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; i < workload->demand_count; i++) starts[keys[i] + 1]++;
    for (int64_t key = 0; key < largest; key++) starts[key + 1] += starts[key];
    for (const struct step *step = workload->steps; step < workload->steps + workload->step_count;
         step++)
        for (int32_t i = step->begin; i < step->end; i++) {
            ranking->ranks[i] = starts[keys[i]]++;
            ranking->experts[ranking->ranks[i]] = workload_expert(workload, step, i);
        }
    free(starts);
    return MOEKIT_OK;
}

moekit_status ranking_make(struct ranking *ranking, const struct workload *workload,
                           enum policy policy, moekit_error *error) {
    ranking->ranks = calloc(workload->demand_count, sizeof *ranking->ranks);
    ranking->experts = calloc(workload->demand_count, sizeof *ranking->experts);
    if (!ranking->ranks || !ranking->experts) return mk_fail_memory(error, "a simulation");
    int32_t *by_expert = calloc(workload->expert_count, sizeof *by_expert);
    if (!by_expert) return mk_fail_memory(error, "a simulation");
    if (policy == POLICY_LFU) key_by_picks(workload, by_expert, ranking->ranks);
    if (policy == POLICY_OPTIMAL) key_by_next_request(workload, by_expert, ranking->ranks);
    free(by_expert);
    return rank_keys(ranking, workload, error);
}

void ranking_free(struct ranking *ranking) {
    free(ranking->ranks);
    free(ranking->experts);
}
