/* The policies that moekit's is compared with. In each, an expert's priority depends only on its
 * last request, not on the budget. So every request gets a distinct priority once, for all budgets.
 */
#ifndef MK_CLI_REPORT_EVICTION_ORDER_H
#define MK_CLI_REPORT_EVICTION_ORDER_H

#include "report/workload.h"

enum policy { POLICY_MOEKIT, POLICY_OPTIMAL, POLICY_LFU, POLICY_LRU, POLICY_COUNT };

/* The lowest priority is evicted first. */
struct eviction_order {
    int32_t *priorities; /* by demand */
    int32_t *experts;    /* by priority */
};

/* Not for POLICY_MOEKIT. Free the order whether this succeeds or not. */
moekit_status eviction_order_make(struct eviction_order *order, const struct workload *workload,
                                  enum policy policy, moekit_error *error);
void eviction_order_free(struct eviction_order *order);

#endif
