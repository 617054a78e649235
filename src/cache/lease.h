/* A lease takes one call through the experts that it needs, in ascending id and within the budget.
 *
 * It holds a consecutive range of them, starting at the first that the call has not finished. It
 * waits for room only while it holds none. So two calls never wait for each other, and a budget of
 * one expert is enough. */
#ifndef MK_CACHE_LEASE_H
#define MK_CACHE_LEASE_H

#include "cache/cache.h"

struct mk_lease {
    /* The caller sets these. Without a cached layer, all the experts are loaded at once, and stay.
     */
    struct mk_cached_layer *cached_layer;
    const struct mk_store *store;
    int threads;
    struct mk_demand *demands; /* by ascending expert id */
    int64_t count;

    /* The callback reads these. `arrivals` lists, in ascending order, the positions in `demands` of
     * the experts that have just become resident. The first `ready` demands have all arrived, and
     * they are released when the callback returns. */
    int32_t *arrivals;
    int64_t arrival_count, ready;

    int64_t released, held; /* the demands from `released` up to `held` are held */
    uint8_t *marks;         /* whether each demand was a miss, and whether it has arrived */
    int32_t *missing;       /* without a cache: the matrices to load */
};

/* Takes the arrays from the arena, for a layer of this many routed experts. */
void mk_lease_take(struct mk_lease *lease, int64_t experts, struct mk_arena *arena);

/* Computes with the experts that have just arrived. */
typedef moekit_status mk_lease_callback(const struct mk_lease *lease, const void *context,
                                        moekit_error *error);

/* Runs the callback for each wave of arriving experts, until all have arrived. The eviction policy
 * and the profile count the demands, unless `tokens` is 0. */
moekit_status mk_lease_run(struct mk_lease *lease, int64_t tokens, mk_lease_callback *callback,
                           const void *context, moekit_error *error);

#endif
