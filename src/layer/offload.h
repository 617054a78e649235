/* The functions through which layers and residuals use a device. src/gpu provides them, so that
 * this folder does not depend on that one. */
#ifndef MK_LAYER_OFFLOAD_H
#define MK_LAYER_OFFLOAD_H

#include <moekit/device.h>

struct mk_offload {
    /* The adopt functions set the handle's `offloaded`. The release functions free it, and must be
     * called even if adopting failed. */
    moekit_status (*adopt_layer)(moekit_layer *layer, moekit_error *error);
    moekit_status (*adopt_residual)(moekit_residual *residual, moekit_error *error);
    void (*release_layer)(moekit_layer *layer);
    void (*release_residual)(moekit_residual *residual);

    moekit_status (*load)(const moekit_layer *layer, moekit_error *error);
    moekit_status (*wait)(const moekit_layer *layer, moekit_error *error);
    bool (*holds)(const moekit_layer *layer, int64_t expert);
    moekit_status (*forward)(const moekit_layer *layer, moekit_workspace *workspace,
                             const moekit_device_call *call, moekit_error *error);

    /* moekit_residual_read() for arguments that have been checked. */
    moekit_status (*read)(const moekit_residual *residual, moekit_workspace *workspace,
                          const float *streams, const float *carried, int64_t tokens, float *x,
                          float *gates, moekit_error *error);
};

/* A moekit_device begins with a pointer to its functions. */
static inline const struct mk_offload *mk_offload_of(const moekit_device *handle) {
    return *(const struct mk_offload *const *)handle;
}

static inline moekit_device_array mk_host_array(const void *data) {
    return (moekit_device_array){(void *)data, 0};
}

static inline moekit_device_call mk_host_call(const float *x, const int32_t *token_ids,
                                              int64_t tokens, float *y) {
    return (moekit_device_call){.size = sizeof(moekit_device_call),
                                .tokens = tokens,
                                .x = mk_host_array(x),
                                .y = mk_host_array(y),
                                .token_ids = mk_host_array(token_ids),
                                .on_host = true};
}

#endif
