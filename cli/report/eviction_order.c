#include "report/eviction_order.h"

#include "base/numbers.h"
#include <stdlib.h>

enum { MOST_COUNTED_PICKS = 1 << 24 };

/* LFU counts the tokens that have picked an expert so far, also while it was out of memory. */
static void key_by_picks(const struct workload *workload, int32_t *picks, int32_t *keys) {
    for (const struct workload_call *call = workload->calls;
         call < workload->calls + workload->call_count; call++)
        for (int32_t i = call->begin; i < call->end; i++) {
            int32_t *count = &picks[workload_expert(workload, call, i)];
            *count += workload->demands[i].tokens;
            keys[i] = *count = (int32_t)mk_min(*count, MOST_COUNTED_PICKS);
        }
}

/* Belady's rule. The key is the next request's distance from the end, or 0 if there is none. */
static void key_by_next_request(const struct workload *workload, int32_t *nexts, int32_t *keys) {
    for (int64_t s = workload->call_count - 1; s >= 0; s--) {
        const struct workload_call *call = &workload->calls[s];
        for (int32_t i = call->begin; i < call->end; i++) {
            int32_t *next = &nexts[workload_expert(workload, call, i)];
            keys[i] = *next;
            *next = (int32_t)workload->demand_count - i;
        }
    }
}

/* Turns keys into priorities by a counting sort. Of equal keys the older is lower, so that no keys
 * at all give LRU. */
static moekit_status sort_keys(struct eviction_order *order, const struct workload *workload,
                               moekit_error *error) {
    int32_t *keys = order->priorities;
    int64_t largest = 0;
    for (int64_t i = 0; i < workload->demand_count; i++) largest = mk_max(largest, keys[i]);
    int32_t *starts = calloc(largest + 2, sizeof *starts);
    if (!starts) return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; i < workload->demand_count; i++) starts[keys[i] + 1]++;
    for (int64_t key = 0; key < largest; key++) starts[key + 1] += starts[key];
    for (const struct workload_call *call = workload->calls;
         call < workload->calls + workload->call_count; call++)
        for (int32_t i = call->begin; i < call->end; i++) {
            order->priorities[i] = starts[keys[i]]++;
            order->experts[order->priorities[i]] = workload_expert(workload, call, i);
        }
    free(starts);
    return MOEKIT_OK;
}

moekit_status eviction_order_make(struct eviction_order *order, const struct workload *workload,
                                  enum policy policy, moekit_error *error) {
    order->priorities = calloc(workload->demand_count, sizeof *order->priorities);
    order->experts = calloc(workload->demand_count, sizeof *order->experts);
    if (!order->priorities || !order->experts) return mk_fail_memory(error, "a simulation");
    int32_t *by_expert = calloc(workload->expert_count, sizeof *by_expert);
    if (!by_expert) return mk_fail_memory(error, "a simulation");
    if (policy == POLICY_LFU) key_by_picks(workload, by_expert, order->priorities);
    if (policy == POLICY_OPTIMAL) key_by_next_request(workload, by_expert, order->priorities);
    free(by_expert);
    return sort_keys(order, workload, error);
}

void eviction_order_free(struct eviction_order *order) {
    free(order->priorities);
    free(order->experts);
}
