/* The eviction policy: evict the expert whose next use is expected to come last.
 *
 * A model runs its layers in a cycle, so the least recently used expert is among the next ones
 * needed, and LRU gets no hits from a cache smaller than one token's experts. Time is counted here
 * in turns: a turn is one layer's call, and a sweep is one turn of every layer. An expert's next
 * use is estimated as its layer's next turn, plus 1 / p - 1 sweeps if a fraction p of recent tokens
 * chose it. Not thread-safe. */
#ifndef MK_CACHE_POLICY_H
#define MK_CACHE_POLICY_H

#include "base/error.h"
#include "base/list.h"

/* Of the evictable experts in a layer, those later in this list are kept longer. */
enum mk_eviction_priority {
    MK_UNEVICTABLE, /* absent, loading, in use or pinned */
    MK_IDLE,        /* resident, and not known to be needed */
    MK_PREFETCHED,  /* prefetched for its layer's next turn */
    MK_NEEDED,      /* a running call has yet to use it */
};

/* How one layer's experts have been used. */
struct mk_usage {
    int64_t experts;
    float *frequencies; /* moving averages of the fraction of tokens that chose each */
    float weight;       /* divides those to correct their start at 0; it grows to 1 */
    uint8_t *priorities;
    int64_t last_turn;
    int64_t weakest; /* the expert that this layer would evict, or -1 */
    bool stale;      /* whether `weakest` must be found again */
    MK_LIST_LINKS(mk_usage);
};

/* A zeroed one is empty. */
struct mk_policy {
    struct {
        MK_LIST(mk_usage);
    } layers;
    int64_t layer_count, turn;
};

/* Every expert starts as MK_UNEVICTABLE. After a failure the usage is not in the policy. */
moekit_status mk_policy_add(struct mk_policy *policy, struct mk_usage *usage, int64_t experts,
                            moekit_error *error);
void mk_policy_remove(struct mk_policy *policy, struct mk_usage *usage);

/* An expert that a call needs, and for how many of its tokens. */
struct mk_demand {
    int32_t expert, tokens;
};

/* Counts a call of `tokens` tokens. */
void mk_policy_observe(struct mk_policy *policy, struct mk_usage *usage,
                       const struct mk_demand *demands, int64_t count, int64_t tokens);

/* Sets an expert's frequency from a profile, before the layer's first call. */
void mk_usage_seed(struct mk_usage *usage, int64_t expert, float frequency);

static inline void mk_usage_set_priority(struct mk_usage *usage, int64_t expert,
                                         enum mk_eviction_priority priority) {
    usage->stale |= usage->priorities[expert] != priority;
    usage->priorities[expert] = (uint8_t)priority;
}

/* The expected number of turns until the expert is used. */
double mk_policy_time_to_use(const struct mk_policy *policy, const struct mk_usage *usage,
                             int64_t expert);

/* The layer whose `weakest` should be evicted, or NULL if every expert is MK_UNEVICTABLE. */
struct mk_usage *mk_policy_victim(struct mk_policy *policy);

/* How many absent experts of this size a call reads ahead of its computing. More would not keep a
 * disk any busier, and each one evicts an expert that might have been a hit. */
int64_t mk_read_ahead(int64_t budget, int64_t bytes);

#endif
