/* Which expert to evict: the one whose next use is expected last.
 *
 * Layers take turns, so the oldest expert is the next one needed, and LRU gets no hit from a cache
 * smaller than one sweep. Here an expert's next use is its layer's next turn, plus as many sweeps
 * as its recent share of tokens suggests. Not thread-safe. */
#ifndef MK_CACHE_POLICY_H
#define MK_CACHE_POLICY_H

#include "base/error.h"
#include <sys/queue.h>

enum mk_eviction_priority {
    MK_UNEVICTABLE, /* absent, on its way, in use or pinned: no candidate */
    MK_IDLE,        /* resident */
    MK_PREFETCHED,  /* prefetched for its layer's next turn */
    MK_NEEDED,      /* a running call has yet to use it */
};

/* One layer's experts. */
struct mk_usage {
    int64_t experts;
    float *frequencies; /* of recent tokens, times `weight` */
    float weight;       /* from 0 to 1, as tokens are seen */
    uint8_t *priorities;
    int64_t last_turn;
    int64_t weakest; /* the layer's own candidate or -1, unless `stale` */
    bool stale;
    LIST_ENTRY(mk_usage) link;
};

/* A zeroed one is empty. */
struct mk_policy {
    LIST_HEAD(, mk_usage) layers;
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

void mk_policy_observe(struct mk_policy *policy, struct mk_usage *usage,
                       const struct mk_demand *demands, int64_t count, int64_t tokens);

/* Before the first call: what an earlier run knew of one expert. */
void mk_usage_seed(struct mk_usage *usage, int64_t expert, float frequency);

static inline void mk_usage_set_priority(struct mk_usage *usage, int64_t expert,
                                         enum mk_eviction_priority priority) {
    usage->stale |= usage->priorities[expert] != priority;
    usage->priorities[expert] = (uint8_t)priority;
}

/* The layer whose `weakest` should go, or NULL if every expert is MK_UNEVICTABLE. */
struct mk_usage *mk_policy_victim(struct mk_policy *policy);

/* How many absent experts of `bytes` a call reads ahead of its work. More would keep a disk no
 * busier, and each evicts an expert that might have been a hit. */
int64_t mk_read_ahead(int64_t budget, int64_t bytes);

#endif
