/* A back end is a set of kernels with its own layout of weights. Each layer takes the first that
 * supports it. All else, from the caller's arrays to budgets and residuals, is shared. */
#ifndef MK_GPU_BACKEND_H
#define MK_GPU_BACKEND_H

#include "gpu/matmul.h"
#include "gpu/placement.h"
#include "gpu/routing.h"

/* What a layer needs of a device cache, in bytes. */
struct mk_slot_sizes {
    int64_t slot;    /* for each routed expert that it holds */
    int64_t table;   /* which tells kernels where those are */
    int64_t block;   /* of an expert on its way there, as mk_gather_matrices() lays it out */
    int64_t staging; /* on the device, while a slot is filled */
};

/* A layer's table, and the slots that it shares with other layers, later in the same buffer. */
struct mk_slot_view {
    moekit_device_array table, slots;
    int64_t slot_bytes;
};

struct mk_slot_fill {
    struct mk_stream on;
    struct mk_slot_view view;
    int32_t expert, slot;
    uint8_t *block; /* pinned; the back end may overwrite it */
    int64_t block_bytes;
    moekit_device_array staging;
};

/* One call of a layer's experts on its device, a chunk of tokens at a time. */
struct mk_device_pass {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    struct mk_stream on;
    struct mk_device_routing *routing; /* NULL if the caller has routed */
    bool computes;                     /* false if the call only routes */
    bool uncounted; /* another pass counts the same tokens in the device's statistics */
    int64_t width;  /* of x and the sums */

    /* Of the chunk in hand. The back end writes the tokens' weighted sums to `sums`. */
    struct mk_gpu_requests requests;
    moekit_device_array x, sums, ids, routing_weights;
    enum mk_gpu_type x_type, sums_type;

    /* What each token's sum starts from, and the logits of the shared expert's router. */
    moekit_device_array starts, shared_logits;

    /* A back end that cuts this array leaves each request's row in it, and `sums` alone. */
    moekit_device_array outputs;

    /* The device's sums and the CPU's, if they do not go straight to the caller. */
    moekit_device_array summed, addend;

    /* With a device cache: where the routed experts are, and room for the ids of some of them. */
    struct mk_slot_view slots;
    moekit_device_array wave_ids;

    /* The back end's own arrays. */
    union {
        struct mk_portable_arrays {
            bool gemv;
            struct mk_device_rows input, router_input, activated;
            moekit_device_array counts, sorted, tiles;
        } portable;
        struct mk_cuda_arrays {
            struct mk_cuda_tiling tilings[MK_CUDA_KINDS];
            struct mk_cuda_call call;
        } cuda;
    };
};

struct mk_backend {
    bool (*supports)(const moekit_layer *layer);

    /* What one routed expert takes of the device's memory. */
    int64_t (*expert_bytes)(const moekit_layer *layer, int64_t expert);

    /* Fills the layer's `weights` with the tables, the routers and the chosen experts. A failure
     * leaves nothing on the device. */
    moekit_status (*pack)(const moekit_layer *layer, const struct mk_upload *upload,
                          moekit_error *error);

    /* Chooses the kernels for chunks of up to `tokens`, and cuts the arrays that they need. */
    void (*workspace)(struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter);

    /* A chunk's run is two steps, so that the CPU can learn its share between them. The first reads
     * x, and fills `ids` and `routing_weights` unless they are given. */
    moekit_status (*route)(struct mk_device_pass *pass, moekit_error *error);
    moekit_status (*run)(const struct mk_device_pass *pass, moekit_error *error);

    /* For a device cache. The second puts an expert in a slot, then enters it in the layer's table,
     * and returns when both are done. */
    struct mk_slot_sizes (*slot_sizes)(const moekit_layer *layer);
    moekit_status (*fill_slot)(const moekit_layer *layer, const struct mk_slot_fill *fill,
                               moekit_error *error);
};

extern const struct mk_backend mk_cuda_backend, mk_portable_backend;

static inline moekit_device_array mk_pass_weights(const struct mk_device_pass *pass) {
    return pass->slots.table.memory ? pass->slots.table
                                    : pass->layer->offloaded->weights.buffer.array;
}

static inline bool mk_pass_has_shared(const struct mk_device_pass *pass) {
    return pass->requests.per_token > pass->requests.top_k;
}

/* Whether the CPU computes some of its experts. */
static inline bool mk_pass_is_split(const struct mk_device_pass *pass) {
    return pass->computes && pass->requests.top_k && pass->layer->offloaded->split;
}

static inline bool mk_pass_is_cached(const struct mk_device_pass *pass) {
    return mk_pass_is_split(pass) && pass->layer->offloaded->member;
}

/* The largest block that one of the layer's routed experts makes. */
static inline int64_t mk_largest_block(const moekit_layer *layer) {
    int64_t bytes = 0;
    for (int64_t e = 0; e < mk_stored_experts(layer); e++)
        bytes =
            mk_max(bytes, mk_gather_matrices(mk_expert_weights(layer, e, 0), MK_PROJECTIONS, NULL));
    return bytes;
}

/* The routing weights multiply either the experts' inputs or their outputs. The other is absent. */
static inline moekit_device_array mk_input_weights(const struct mk_device_pass *pass) {
    return pass->layer->info.weight_on_input ? pass->routing_weights : MK_NO_ARRAY;
}

static inline moekit_device_array mk_output_weights(const struct mk_device_pass *pass) {
    return pass->layer->info.weight_on_input ? MK_NO_ARRAY : pass->routing_weights;
}

_Static_assert((int)MK_GPU_CURVE_SILU == MK_CURVE_SILU &&
                   (int)MK_GPU_CURVE_RELU_SQUARED == MK_CURVE_RELU_SQUARED &&
                   (int)MK_GPU_CURVE_RELU == MK_CURVE_RELU &&
                   (int)MK_GPU_CURVE_GELU == MK_CURVE_GELU,
               "kernels read a curve as it is");

static inline struct mk_gpu_activation mk_activation_of(const moekit_layer *layer, int kind) {
    const struct mk_gating *g = &layer->kinds[kind].gating;
    return (struct mk_gpu_activation){g->curve,    layer->info.limit_after_activation,
                                      g->ungated,  g->slope,
                                      g->shift,    g->limit,
                                      g->gate_cap, g->up_cap};
}

#endif
