/* The experts that a budget of device memory leaves to the CPU. */
#ifndef MK_GPU_CPU_SHARE_H
#define MK_GPU_CPU_SHARE_H

#include "gpu/backend.h"

struct mk_cpu_share {
    const struct mk_device_pass *pass;
    float *x, *routing_weights;
    uint16_t *narrow_x; /* if the caller's has 16 bits */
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
