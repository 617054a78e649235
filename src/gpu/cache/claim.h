/* A claim is one call's use of a device cache: the experts that it holds there, and those that it
 * streams through slots that it has borrowed. */
#ifndef MK_GPU_CACHE_CLAIM_H
#define MK_GPU_CACHE_CLAIM_H

#include "gpu/cache/cache.h"

struct mk_claim {
    /* The caller sets these. */
    const moekit_layer *layer;
    const struct mk_demand *demands;
    int64_t count, tokens;

    struct mk_slot_view view;
    struct mk_demand *hits;
    int64_t hit_count;

    /* The first `transfer_count` misses are streamed, and the CPU computes the others. The first
     * `kept` of those stay in the cache. The rest take turns at the `window` slots, so a transfer
     * must wait until the device has finished with the one that is `window` before it. */
    struct mk_demand *misses;
    struct mk_transfer *transfers;
    int64_t miss_count, transfer_count, kept, window;
    int32_t window_slots[MK_MOST_WINDOW];
    int64_t queued;

    moekit_error failure;       /* of a transfer */
    double started;             /* when the first transfer was queued */
    double seconds[MK_WORKERS]; /* the caller measures the device's and the CPU's */
};

/* Takes the arrays from the arena, for the claim's layer. */
void mk_claim_take(struct mk_claim *claim, struct mk_arena *arena);

/* Holds the hits, and decides about the misses. End the claim only if this succeeds. */
moekit_status mk_claim_begin(struct mk_claim *claim, moekit_error *error);

/* Says that the device has finished with the first `done` transfers, and queues all those whose
 * slots are now free. */
void mk_claim_advance(struct mk_claim *claim, int64_t done);

/* Waits until the transfers from `first` up to `end`, which must have been queued, are in their
 * slots. */
moekit_status mk_claim_await(struct mk_claim *claim, int64_t first, int64_t end,
                             moekit_error *error);

/* The device must have finished the call's work. Only a call that `succeeded` is measured. */
void mk_claim_end(struct mk_claim *claim, bool succeeded);

#endif
