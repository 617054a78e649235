/* A call's way through the experts that it needs, in ascending id and within the budget.
 *
 * It holds a run of them that starts at the first it has not finished, and waits for room only
 * while it holds none. So no two calls wait for each other, and one buffer is enough. */
#ifndef MK_CACHE_LEASE_H
#define MK_CACHE_LEASE_H

#include "cache/cache.h"

struct mk_lease {
    /* The caller's. Without a cached layer, the store's experts all arrive at once, and stay. */
    struct mk_cached_layer *cached_layer;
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
void mk_lease_take(struct mk_lease *lease, int64_t experts, struct mk_arena *arena);

/* Computes with the experts that have just arrived. */
typedef moekit_status mk_lease_callback(const struct mk_lease *lease, const void *context,
                                        moekit_error *error);

/* Steps until all demands are ready. They teach the policy, unless `tokens` is 0. */
moekit_status mk_lease_run(struct mk_lease *lease, int64_t tokens, mk_lease_callback *callback,
                           const void *context, moekit_error *error);

#endif
