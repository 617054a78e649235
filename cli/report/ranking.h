/* The policies that moekit's is compared with. In each, an expert's place in the line for eviction
 * is settled by its last request and not by the budget, so all requests are ranked in advance. */
#ifndef MK_CLI_REPORT_RANKING_H
#define MK_CLI_REPORT_RANKING_H

#include "report/workload.h"

enum policy { POLICY_MOEKIT, POLICY_OPTIMAL, POLICY_LFU, POLICY_LRU, POLICY_COUNT };

/* The lowest rank goes first. */
struct ranking {
    int32_t *ranks;   /* by demand */
    int32_t *experts; /* by rank */
};

/* Not for POLICY_MOEKIT. Free the ranking whether this succeeds or not. */
moekit_status ranking_make(struct ranking *ranking, const struct workload *workload,
                           enum policy policy, moekit_error *error);
void ranking_free(struct ranking *ranking);

#endif
