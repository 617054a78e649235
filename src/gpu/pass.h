/* One call of a layer on its device, a chunk of tokens at a time. */
#ifndef MK_GPU_PASS_H
#define MK_GPU_PASS_H

#include "gpu/placement.h"
#include "gpu/products.h"

struct mk_device_pass {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    struct mk_stream on;
    bool few; /* the form of the experts' kernels */

    /* Of the chunk in hand. x is dense, and `rows` the same as products read it. */
    struct mk_gpu_requests requests;
    struct mk_device_rows rows;
    moekit_device_array x, starts, ids, shares, shared_logits;
};

static inline moekit_device_array mk_pass_weights(const struct mk_device_pass *pass) {
    return pass->layer->offloaded->weights.buffer.array;
}

/* routing.c: from logits to ids and shares. */

struct mk_device_routing {
    moekit_resident_rule rule;
    moekit_routing_stats *departure; /* or NULL */
    moekit_device_array logits, keys, resident, changes;
};

void mk_cut_routing(const struct mk_device_pass *pass, struct mk_device_routing *routing,
                    int64_t tokens, struct mk_cutter *cutter);

/* `later` tokens of the call follow the chunk. */
moekit_status mk_route_chunk(const struct mk_device_pass *pass,
                             const struct mk_device_routing *routing, moekit_device_array token_ids,
                             int64_t later, moekit_error *error);

/* experts.c: the device's experts. */

struct mk_device_experts {
    struct mk_device_rows activated;
    moekit_device_array counts, sorted, tiles, outputs; /* for many tokens */
};

struct mk_device_experts mk_cut_experts(const struct mk_device_pass *pass, int64_t tokens,
                                        struct mk_cutter *cutter);

/* Few tokens get their weighted sums in `summed`, and many their requests' rows in `outputs`. */
moekit_status mk_run_experts(const struct mk_device_pass *pass,
                             const struct mk_device_experts *experts, moekit_device_array summed,
                             moekit_error *error);

/* cpu_share.c: the experts that a budget leaves to the CPU. */

struct mk_cpu_share {
    const struct mk_device_pass *pass;
    float *x, *shares;
    int32_t *ids;
    struct mk_demand *demands;
    int64_t requests;
};

/* Waits for the chunk's routing, and copies what the CPU needs. */
moekit_status mk_fetch_cpu_share(const struct mk_device_pass *pass, struct mk_cpu_share *share,
                                 moekit_error *error);

/* Computes its weighted sums while the device works, and copies them to `addend`. */
moekit_status mk_run_cpu_share(const struct mk_cpu_share *share, moekit_device_array addend,
                               moekit_error *error);

#endif
