#ifndef MK_LAYER_LAYER_H
#define MK_LAYER_LAYER_H

#include "cache/lease.h"
#include "layer/description.h"
#include "layer/offload.h"
#include "matmul/activations.h"
#include "store/store.h"

/* There are two kinds of expert, routed and shared. This is what the experts of one kind have in
 * common. */
struct mk_expert_kind {
    int64_t intermediate_size; /* 0 if the layer has no expert of this kind */
    struct mk_gating gating;
    struct mk_input_needs needs; /* of the down projections */
};

enum { MK_ROUTED, MK_SHARED, MK_EXPERT_KINDS };

/* The facts about the routed experts that decide how small a form tokens and sums can take between
 * MPI ranks without changing a result. */
struct mk_routed_traits {
    struct mk_input_needs input_needs;
    bool reads_floats; /* some matrix multiplies floats, not int8 made from them */
    bool down_bias;
};

/* Replaces mk_experts_on_cpu() for experts that are read in place. src/train provides it. */
typedef moekit_status mk_experts_in_place(const moekit_layer *layer, moekit_workspace *workspace,
                                          bool shared, const float *x, int64_t tokens,
                                          const int32_t *ids, const float *weights, int64_t top_k,
                                          float *y, moekit_error *error);

struct moekit_layer {
    struct mk_settings settings;
    moekit_layer_info info;
    moekit_routing routing; /* owns its tables, except a trainable layer's correction bias */
    struct mk_expert_kind kinds[MK_EXPERT_KINDS];
    struct mk_input_needs input_needs; /* of the gate and up projections */
    struct mk_store store; /* each expert's projections, the shared expert's, then the routers */
    struct mk_cached_layer *cached_layer; /* if a cache holds the experts */
    struct mk_owner owner;
    struct mk_device_layer *offloaded; /* if it has a device */

    uint64_t identity; /* unique among the layers that this process has made */
    bool trainable;
    mk_experts_in_place *experts_in_place; /* NULL if all the experts' matrices are packed */

    int64_t index;
    struct mk_shard shard;          /* the experts of other shards are absent from the store */
    struct mk_routed_traits routed; /* covers the experts of all shards */
    int32_t serial;                 /* identifies the layer across MPI ranks */
};

static inline bool mk_layer_holds(const moekit_layer *layer, int64_t expert) {
    return mk_shard_holds(layer->shard, layer->info.experts, expert);
}

moekit_status mk_check_held(const moekit_layer *layer, int64_t expert, moekit_error *error);

/* The layer must have a device. */
static inline const struct mk_offload *mk_layer_offload(const moekit_layer *layer) {
    return mk_offload_of(layer->settings.device);
}

/* The shared expert is number `info.experts`. */
static inline struct mk_weights *mk_expert_weights(const moekit_layer *layer, int64_t expert,
                                                   moekit_projection projection) {
    return &layer->store.weights[expert * MK_PROJECTIONS + projection];
}

static inline struct mk_weights *mk_router_weights(const moekit_layer *layer, int kind) {
    return &layer->store.weights[(layer->info.experts + 1) * MK_PROJECTIONS + kind];
}

/* Returns how many of `tokens` go through the experts at once, as one chunk. */
int64_t mk_layer_chunk(const moekit_layer *layer, int64_t tokens, int64_t bytes_per_token);

static inline struct mk_lease mk_layer_lease(const moekit_layer *layer, int threads) {
    return (struct mk_lease){
        .cached_layer = layer->cached_layer, .store = &layer->store, .threads = threads};
}

/* Adds to a lease those of experts `first` to `end` that have requests. `offsets` are as
 * moekit_sort() gives them. */
static inline void mk_demand_sorted(struct mk_lease *lease, const int64_t *offsets, int64_t first,
                                    int64_t end) {
    for (int64_t e = first; e < end; e++) {
        int64_t requests = mk_min(offsets[e + 1] - offsets[e], INT32_MAX);
        if (requests)
            lease->demands[lease->count++] = (struct mk_demand){(int32_t)e, (int32_t)requests};
    }
}

#endif
