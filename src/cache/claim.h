/* A call's way through the experts that it needs, in ascending id and within the budget.
 *
 * It holds a run of them that starts at the first it has not finished, and waits for room only
 * while it holds none. So no two calls wait for each other, and one slot is enough. */
#ifndef MK_CACHE_CLAIM_H
#define MK_CACHE_CLAIM_H

#include "cache/cache.h"

struct mk_claim {
    /* The caller's. Without a tenant, the store's experts all arrive at once, and stay. */
    struct mk_tenant *tenant;
    const struct mk_store *store;
    int threads;
    struct mk_demand *demands; /* ascending */
    int64_t count;

    /* After each wait: the demands that have newly arrived, ascending, and how many from the start
     * have arrived without a gap. The next wait gives those up. */
    int32_t *arrivals;
    int64_t arrival_count, ready;

    int64_t released, held;
    uint8_t *marks;
    int32_t *missing;
};

/* Takes the arrays for a layer of this many routed experts. */
void mk_claim_take(struct mk_claim *claim, int64_t experts, struct mk_arena *arena);

/* Computes with the experts that have just arrived. */
typedef moekit_status mk_claim_step(const struct mk_claim *claim, const void *context,
                                    moekit_error *error);

/* Steps until all demands are ready. They teach the policy, unless `tokens` is 0. */
moekit_status mk_claim_run(struct mk_claim *claim, int64_t tokens, mk_claim_step *step,
                           const void *context, moekit_error *error);

#endif
