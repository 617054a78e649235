/* A trace's calls, replayed through the device cache's own bookkeeping. An upload is taken to end
 * before its layer's next call. LRU and a fixed placement are replayed beside it, in as many slots.
 */
#ifndef MK_CLI_REPORT_DEVICE_REPLAY_H
#define MK_CLI_REPORT_DEVICE_REPLAY_H

#include "cache/slots.h"
#include "report/tiers.h"

struct replayed_expert {
    int32_t tokens; /* of the call in hand; 0 between calls */
    int32_t picks;  /* in the calls before device_replay_fix() */
    bool fixed, in_lru;
    MK_LIST_LINKS(replayed_expert);
};

struct replayed_pool {
    struct mk_slots slots;
    int64_t slot_bytes, lru_count;
    struct {
        MK_LIST(replayed_expert);
    } lru; /* oldest first */
};

struct replayed_layer {
    struct mk_slot_layer slotted;
    struct replayed_pool *pool; /* NULL until the layer is in it */
    struct replayed_expert *experts;
};

struct device_replay {
    const struct load *load;
    struct replayed_layer *layers;
    struct replayed_pool *pools;
    struct replayed_expert *experts;
    int64_t pool_count;

    /* Of the call in hand. */
    struct mk_demand *demands;
    int64_t demand_count;
};

/* Close the replay whether this succeeds or not. */
moekit_status device_replay_open(struct device_replay *replay, const struct load *load,
                                 int64_t budget, moekit_error *error);
void device_replay_close(struct device_replay *replay);

/* Lists a call's demands, and adds those that each placement holds to `hits`. */
void device_replay_begin(struct device_replay *replay, const struct mk_trace_call *call,
                         int64_t hits[PLACEMENT_COUNT]);

/* Lets the cache react to that call, and returns how many experts it uploads. */
int device_replay_end(struct device_replay *replay, const struct mk_trace_call *call);

/* Gives each layer of the fixed placement the experts that it has picked most so far. */
void device_replay_fix(struct device_replay *replay);

#endif
