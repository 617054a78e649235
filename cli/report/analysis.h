/* All the figures of a report: the load, and what each policy makes of it at a range of budgets. */
#ifndef MK_CLI_REPORT_ANALYSIS_H
#define MK_CLI_REPORT_ANALYSIS_H

#include "report/simulation.h"
#include "report/tiers.h"

enum { MOST_CURVE_STEPS = 20, FINER_STEPS = 2, TARGET_COUNT = 4 };

struct point {
    int64_t budget;
    int target_percent; /* the hit rate that the budget was found for, or 0 */
    struct outcome outcomes[POLICY_COUNT];
};

struct analysis {
    struct load load;
    int64_t sample_stride; /* above 1, the outcomes are estimates from one expert in this many */

    /* The curve by ascending budget, then the targets, then any budget that was asked about. There
     * are none if no expert is requested twice. */
    struct point points[FINER_STEPS + MOST_CURVE_STEPS + TARGET_COUNT + 1];
    int point_count, curve_count;
    int64_t curve_step;
    const struct point *targets, *asked; /* or NULL */

    struct tiers tiers; /* if its machine has a device budget */
};

struct report_options {
    const char *trace;
    struct machine machine;
    bool exact;
    int threads;
};

/* Free the analysis whether this succeeds or not. A failure names the trace. */
moekit_status analyse(struct analysis *analysis, const struct report_options *options,
                      moekit_error *error);
void analysis_free(struct analysis *analysis);

#endif
