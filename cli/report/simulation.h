/* The cache of src/cache/lease.c without its memory and threads. Reads end in the order in which
 * they began, and take longer than computing does. */
#ifndef MK_CLI_REPORT_SIMULATION_H
#define MK_CLI_REPORT_SIMULATION_H

#include "report/eviction_order.h"

/* Every policy misses an expert's first request, so the rates leave those out. */
struct outcome {
    double hit_rate;
    double bytes_per_token; /* read from files */
};

/* From an empty cache. The budget must hold the largest expert. POLICY_MOEKIT needs no order. */
moekit_status simulate(const struct workload *workload, enum policy policy,
                       const struct eviction_order *order, int64_t budget, struct outcome *outcome,
                       moekit_error *error);

#endif
