/* A layer's weights in the CUDA back end's layouts: `supports`, `expert_bytes` and `pack`. */
#ifndef MK_GPU_CUDA_WEIGHTS_H
#define MK_GPU_CUDA_WEIGHTS_H

#include "gpu/upload.h"

struct mk_cuda_weights {
    struct mk_cuda_experts kinds[MK_CUDA_KINDS]; /* without a call's arrays */
    struct mk_cuda_router router;
    int32_t *device_index;
};

/* It leaves the layouts that it found in the layer, for the other two. */
bool mk_cuda_supports(const moekit_layer *layer);
int64_t mk_cuda_expert_bytes(const moekit_layer *layer, int64_t expert);
moekit_status mk_cuda_pack(const moekit_layer *layer, const struct mk_upload *upload,
                           moekit_error *error);

#endif
