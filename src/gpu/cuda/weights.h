/* A layer's weights in the CUDA back end's layouts, in a buffer of its own or in a device cache. */
#ifndef MK_GPU_CUDA_WEIGHTS_H
#define MK_GPU_CUDA_WEIGHTS_H

#include "gpu/upload.h"

struct mk_cuda_weights {
    struct mk_cuda_experts kinds[MK_CUDA_KINDS]; /* without a call's arrays */
    struct mk_cuda_router router;
    int32_t *device_index;
};

/* It leaves the layouts that it found in the layer, for the other functions. */
bool mk_cuda_supports(const moekit_layer *layer);
int64_t mk_cuda_expert_bytes(const moekit_layer *layer, int64_t expert);
moekit_status mk_cuda_pack(const moekit_layer *layer, const struct mk_upload *upload,
                           moekit_error *error);

struct mk_slot_view;
struct mk_slot_fill;

struct mk_slot_sizes mk_cuda_slot_sizes(const moekit_layer *layer);
moekit_status mk_cuda_fill_slot(const moekit_layer *layer, const struct mk_slot_fill *fill,
                                moekit_error *error);

/* Points `routed` at a device cache's slots, each of which holds an up and then a down matrix. */
void mk_cuda_use_slots(const moekit_layer *layer, const struct mk_slot_view *view,
                       struct mk_cuda_experts *routed);

#endif
