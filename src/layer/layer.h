#ifndef MK_LAYER_LAYER_H
#define MK_LAYER_LAYER_H

#include "cache/claim.h"
#include "layer/description.h"
#include "layer/offload.h"
#include "layer/rows.h"
#include "store/store.h"

/* What the routed experts have in common, or the same for the shared one. */
struct mk_expert_class {
    int64_t width; /* 0 if there is none */
    struct mk_gating gating;
    struct mk_needs needs; /* of the down projections */
};

enum { MK_ROUTED, MK_SHARED, MK_CLASSES };

/* What decides the forms in which tokens and sums may pass between shards and lose nothing. */
struct mk_routed_traits {
    struct mk_needs input_needs;
    bool reads_floats; /* and not only to make int8 of them */
    bool down_bias;
};

/* mk_experts_on_cpu() for experts that are read in place. src/train provides it. */
typedef moekit_status mk_experts_in_place(const moekit_layer *layer, moekit_workspace *workspace,
                                          bool shared, const float *x, int64_t tokens,
                                          const int32_t *ids, const float *weights, int64_t slots,
                                          float *y, moekit_error *error);

struct moekit_layer {
    struct mk_engine engine;
    moekit_layer_info info;
    moekit_routing routing; /* owns its two tables, but a trainable layer's bias is the caller's */
    struct mk_expert_class classes[MK_CLASSES];
    struct mk_needs input_needs; /* of the gate and up projections */
    struct mk_store store;    /* each expert's projections, the shared expert's, then the routers */
    struct mk_tenant *tenant; /* if a cache holds the experts */
    struct mk_owner owner;
    struct mk_device_layer *offloaded; /* if it has a device */

    uint64_t identity; /* no other layer of this process has had it */
    bool trainable;
    mk_experts_in_place *experts_in_place; /* NULL if all their matrices are packed */

    int64_t index;
    struct mk_shard shard;          /* the experts of other shards are absent from the store */
    struct mk_routed_traits routed; /* of every shard's experts */
    int32_t serial;                 /* the same in all of a layer's shards */
};

static inline bool mk_layer_holds(const moekit_layer *layer, int64_t expert) {
    return mk_shard_holds(layer->shard, layer->info.experts, expert);
}

moekit_status mk_check_held(const moekit_layer *layer, int64_t expert, moekit_error *error);

moekit_status mk_check_router(const moekit_layer *layer, int class, moekit_error *error);

/* moekit_route() that on the CPU also gives the logits, unless those are NULL. */
moekit_status mk_route(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                       const int32_t *token_ids, int64_t tokens, float *logits, int32_t *ids,
                       float *weights, moekit_error *error);

/* moekit_experts() for arguments that have been checked, even if the layer has a device. */
moekit_status mk_experts_on_cpu(const moekit_layer *layer, moekit_workspace *workspace,
                                moekit_experts_part part, const float *x, int64_t tokens,
                                const int32_t *ids, const float *weights, int64_t slots, float *y,
                                moekit_error *error);

/* For a layer that has a device. */
static inline const struct mk_offload *mk_layer_offload(const moekit_layer *layer) {
    return mk_offload_of(layer->engine.device);
}

/* The shared expert is number `info.experts`. */
static inline struct mk_weights *mk_expert_weights(const moekit_layer *layer, int64_t expert,
                                                   moekit_projection projection) {
    return &layer->store.weights[expert * MK_PROJECTIONS + projection];
}

static inline struct mk_weights *mk_router_weights(const moekit_layer *layer, int class) {
    return &layer->store.weights[(layer->info.experts + 1) * MK_PROJECTIONS + class];
}

/* How many of `tokens` go through the experts at once. */
int64_t mk_layer_chunk(const moekit_layer *layer, int64_t tokens, int64_t bytes_per_token);

static inline struct mk_claim mk_layer_claim(const moekit_layer *layer, int threads) {
    return (struct mk_claim){.tenant = layer->tenant, .store = &layer->store, .threads = threads};
}

#endif
