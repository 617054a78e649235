#ifndef MK_LAYER_LAYER_H
#define MK_LAYER_LAYER_H

#include "cache/lease.h"
#include "layer/description.h"
#include "layer/norm.h"
#include "layer/offload.h"
#include "layer/remote.h"
#include "matmul/activations.h"
#include "store/store.h"

/* There are two kinds of expert, routed and shared. This is what the experts of one kind have in
 * common. */
struct mk_expert_kind {
    int64_t intermediate_size; /* 0 if the layer has no expert of this kind */
    int64_t width;             /* of its input and output */
    struct mk_gating gating;
    bool weight_on_input;
    const struct mk_norm *output_norm; /* or NULL */
    struct mk_input_needs needs;       /* of the down projections */
};

enum { MK_ROUTED, MK_SHARED, MK_EXPERT_KINDS };

/* The facts about the routed experts that decide how small a form tokens and sums can take between
 * MPI ranks without changing a result. */
struct mk_routed_traits {
    struct mk_input_needs input_needs;
    bool reads_floats;      /* some matrix multiplies floats, not int8 made from them */
    bool weight_after_down; /* a bias or a norm comes between the down matrix and the weight */
};

/* The experts' work on some tokens. Each kind of expert reads its x and adds up in its y, which are
 * [tokens, that kind's width]. Both kinds have the same arrays unless the layer is wrapped, and
 * then those of a kind that takes no part are NULL. */
struct mk_experts_io {
    int64_t tokens, top_k;
    const int32_t *ids;   /* [tokens, top_k]; never an identity expert */
    const float *weights; /* [tokens, top_k] */
    bool shared;          /* the shared expert takes part */
    const float *x[MK_EXPERT_KINDS];
    float *y[MK_EXPERT_KINDS];
};

/* Replaces the fused pass for experts that are read in place. src/train provides it. */
typedef moekit_status mk_experts_in_place(const moekit_layer *layer, moekit_workspace *workspace,
                                          const struct mk_experts_io *io, moekit_error *error);

enum { MK_LATENT_IN, MK_LATENT_OUT, MK_LATENT_PROJECTIONS };

struct moekit_layer {
    struct mk_settings settings;
    moekit_layer_info info;
    moekit_routing routing; /* owns its tables, except a trainable layer's correction bias */
    struct mk_expert_kind kinds[MK_EXPERT_KINDS];
    struct mk_input_needs input_needs; /* of the gate and up projections */
    struct mk_norm norms[MK_NORM_PLACES];
    /* Some step comes before or after the experts, so that each kind's sum is needed alone: see
     * experts/wrapper.h. */
    bool wrapped;
    /* Each expert's projections, the shared expert's, the routers, then the latent projections. */
    struct mk_store store;
    struct mk_cached_layer *cached_layer; /* if a cache holds the experts */
    struct mk_packed_layer *packed_file;  /* if the experts come from one */
    struct mk_owner owner;
    struct mk_device_layer *offloaded; /* if it has a device */
    struct mk_remote_layer *remote;    /* if it has a cluster */

    uint64_t identity; /* unique among the layers that this process has made */
    bool trainable;
    mk_experts_in_place *experts_in_place; /* NULL if all the experts' matrices are packed */

    int64_t index;
    struct mk_shard shard;          /* the experts of other shards are absent from the store */
    struct mk_routed_traits routed; /* covers the experts of all shards */
    int32_t serial;                 /* identifies the layer across MPI ranks */
};

/* Returns the number of routed experts that have matrices. The identity experts follow them. */
static inline int64_t mk_stored_experts(const moekit_layer *layer) {
    return layer->info.experts - layer->info.identity_experts;
}

static inline bool mk_layer_holds(const moekit_layer *layer, int64_t expert) {
    return mk_shard_holds(layer->shard, mk_stored_experts(layer), expert);
}

moekit_status mk_check_held(const moekit_layer *layer, int64_t expert, moekit_error *error);

/* The layer must have a device. */
static inline const struct mk_offload *mk_layer_offload(const moekit_layer *layer) {
    return mk_offload_of(layer->settings.device);
}

/* The layer must have a cluster. */
static inline const struct mk_remote *mk_layer_remote(const moekit_layer *layer) {
    return mk_remote_of(layer->settings.cluster);
}

/* moekit_layer_load_experts() for those that this process holds on the CPU. */
moekit_status mk_load_held_experts(const moekit_layer *layer, moekit_experts_part part,
                                   moekit_error *error);

/* The shared expert is number `info.experts`. */
static inline struct mk_weights *mk_expert_weights(const moekit_layer *layer, int64_t expert,
                                                   moekit_projection projection) {
    return &layer->store.weights[expert * MK_PROJECTIONS + projection];
}

/* Returns how many of the store's matrices, which are its first, belong to experts. */
static inline int64_t mk_expert_matrices(const moekit_layer *layer) {
    return (layer->info.experts + 1) * MK_PROJECTIONS;
}

static inline struct mk_weights *mk_router_weights(const moekit_layer *layer, int kind) {
    return &layer->store.weights[mk_expert_matrices(layer) + kind];
}

static inline struct mk_weights *mk_latent_weights(const moekit_layer *layer, int projection) {
    return &layer->store.weights[mk_expert_matrices(layer) + MK_EXPERT_KINDS + projection];
}

static inline moekit_projection mk_first_projection(const moekit_layer *layer) {
    return layer->info.gated ? MOEKIT_GATE : MOEKIT_UP;
}

/* Returns how many sums each token has: one for both kinds of expert, or one for each. */
static inline int mk_sums_per_token(const moekit_layer *layer) {
    return layer->wrapped ? MK_EXPERT_KINDS : 1;
}

static inline int64_t mk_widest_sum(const moekit_layer *layer) {
    return mk_max(layer->info.hidden, layer->info.latent_size);
}

static inline bool mk_part_has_shared(const moekit_layer *layer, moekit_experts_part part) {
    return part != MOEKIT_ROUTED_EXPERTS && layer->info.shared_intermediate_size;
}

/* Returns the work on `count` of the tokens, from `first` on. */
static inline struct mk_experts_io mk_io_part(const moekit_layer *layer, struct mk_experts_io io,
                                              int64_t first, int64_t count) {
    io.tokens = count;
    io.ids = io.top_k ? io.ids + first * io.top_k : NULL;
    io.weights = io.top_k ? io.weights + first * io.top_k : NULL;
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        if (io.x[kind]) io.x[kind] += first * layer->kinds[kind].width;
        if (io.y[kind]) io.y[kind] += first * layer->kinds[kind].width;
    }
    return io;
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
