/* A trace's requests as the cache meets them, made once for all simulations.
 *
 * To keep a long trace quick it may hold only a sample: every nth expert in order of size and use,
 * with all of its requests. With a budget scaled to match, it has the same hit rate as the whole.
 */
#ifndef MK_CLI_REPORT_WORKLOAD_H
#define MK_CLI_REPORT_WORKLOAD_H

#include "cache/policy.h"
#include "report/load.h"

struct workload_call {
    int32_t layer, tokens;
    int32_t begin, end; /* its demands, by ascending expert */
};

struct workload {
    const struct load *load;
    int64_t sample_stride; /* one expert in this many is kept */

    /* The kept experts, numbered without gaps. A demand counts from its layer's first. */
    struct expert_load *experts;
    int32_t *firsts; /* [layers + 1] */
    int64_t expert_count, bytes;

    struct workload_call *calls;
    struct mk_demand *demands;
    int64_t call_count, demand_count;
};

/* Free the workload whether this succeeds or not. `exact` forbids a sample. */
moekit_status workload_make(struct workload *workload, const struct mk_recording *recording,
                            const struct load *load, bool exact, moekit_error *error);
void workload_free(struct workload *workload);

static inline int32_t workload_expert(const struct workload *workload,
                                      const struct workload_call *call, int64_t demand) {
    return workload->firsts[call->layer] + workload->demands[demand].expert;
}

#endif
