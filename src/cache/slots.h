/* Which experts have one of a device's equal slots, and which should get one next. This is only the
 * bookkeeping, so that `moekit report` can replay a trace through it. Not thread-safe.
 *
 * It differs from the cache in the host's memory in that a miss need not be loaded: the CPU can
 * compute it. So a miss gets a slot only if the eviction policy expects it back sooner than the
 * expert that it would replace. */
#ifndef MK_CACHE_SLOTS_H
#define MK_CACHE_SLOTS_H

#include "cache/policy.h"

enum {
    MK_NO_SLOT = -1,
    MK_SLOT_FILLING = -2,
    MK_MOST_ADMISSIONS = 4, /* in one call */
    MK_MOST_WINDOW = 32,
};

struct mk_slot_layer {
    struct mk_usage usage; /* must be first: the policy's victim is cast back to this struct */
    struct mk_slot_entry {
        int32_t slot;
        int32_t holds; /* running calls that use it; it cannot be evicted while there are any */
    } * entries;
    int64_t resident;
    int64_t share; /* its equal part of the slots that are not the window */
};

/* A zeroed one is empty. */
struct mk_slots {
    struct mk_policy policy;
    int64_t experts; /* of all its layers */
    int64_t count, free_count;
    int32_t *free;
    int64_t window; /* how many slots a prompt may borrow to stream experts through */
    double credit;  /* how many uploads the hits so far have paid for */
    int64_t evictions;
};

moekit_status mk_slots_add(struct mk_slots *slots, struct mk_slot_layer *layer, int64_t experts,
                           moekit_error *error);

/* None of its experts may be held or filling. */
void mk_slots_remove(struct mk_slots *slots, struct mk_slot_layer *layer);

/* Returns how many slots these layers get of a `budget` that is for experts of `wanted` bytes in
 * all, and takes their part out of both. Each size of expert thus gets the same fraction, and what
 * rounding leaves goes to the next. */
int64_t mk_slots_divide(const struct mk_slots *slots, int64_t slot_bytes, int64_t *budget,
                        int64_t *wanted);

/* Starts again with `count` free slots. What the policy has learnt stays. A count of 0 frees the
 * list of slots, and cannot fail. */
moekit_status mk_slots_reset(struct mk_slots *slots, int64_t count, moekit_error *error);

static inline bool mk_slots_has(const struct mk_slot_layer *layer, int64_t expert) {
    return layer->entries[expert].slot >= 0;
}

/* Adds `change` to the holds of an expert that has a slot. */
void mk_slots_hold(struct mk_slot_layer *layer, int64_t expert, int change);

/* Gives a free slot, or else evicts an expert for one. MK_NO_SLOT if all are held or filling. */
int32_t mk_slots_take(struct mk_slots *slots);

static inline void mk_slots_give_back(struct mk_slots *slots, int32_t slot) {
    slots->free[slots->free_count++] = slot;
}

/* Ends an upload. If `filled`, the slot now holds the expert, and otherwise it is free again. */
void mk_slots_put(struct mk_slots *slots, struct mk_slot_layer *layer, int64_t expert, int32_t slot,
                  bool filled);

/* Whether the expert is expected back sooner than the one that mk_slots_take() would evict. */
bool mk_slots_prefer(struct mk_slots *slots, const struct mk_slot_layer *layer, int64_t expert);

struct mk_admission {
    int32_t expert, slot;
};

/* Chooses up to `most` of a call's misses to upload, marks them as filling, and returns how many.
 * The policy must have observed the call. */
int mk_slots_admit(struct mk_slots *slots, struct mk_slot_layer *layer,
                   const struct mk_demand *demands, int64_t count, int most,
                   struct mk_admission admissions[MK_MOST_ADMISSIONS]);

#endif
