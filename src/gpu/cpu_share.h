/* The experts that a budget of device memory leaves to the CPU. */
#ifndef MK_GPU_CPU_SHARE_H
#define MK_GPU_CPU_SHARE_H

#include "gpu/backend.h"

struct mk_cpu_share {
    const struct mk_device_pass *pass;

    /* The chunk's routing. */
    int32_t *chosen;           /* its ids */
    struct mk_demand *demands; /* by ascending expert */
    int64_t demand_count;

    bool *on_cpu; /* [experts]; it starts as all false, and the caller marks the CPU's */

    /* The CPU's part. */
    float *x, *routing_weights;
    uint16_t *narrow_x; /* if the caller's has 16 bits */
    int32_t *ids;
    int64_t requests;
    struct mk_demand *device_demands;
};

/* Waits for the chunk's routing, and counts each expert's tokens. */
moekit_status mk_fetch_routing(const struct mk_device_pass *pass, struct mk_cpu_share *share,
                               moekit_error *error);

/* Counts the CPU's requests, and if there are any copies what it needs for them. */
moekit_status mk_fetch_cpu_share(struct mk_cpu_share *share, moekit_error *error);

/* Computes their weighted sums. It does not use the device, which can work meanwhile. */
moekit_status mk_compute_cpu_share(const struct mk_cpu_share *share, moekit_error *error);

/* Copies those sums to the pass's `addend`. */
moekit_status mk_send_cpu_share(const struct mk_cpu_share *share, moekit_error *error);

#endif
