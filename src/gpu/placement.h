/* Which of a layer's experts live on its device, and getting them there. */
#ifndef MK_GPU_PLACEMENT_H
#define MK_GPU_PLACEMENT_H

#include "gpu/cuda/weights.h"
#include "gpu/upload.h"
#include "layer/layer.h"

/* A layer's tables. The last are its norms' gains, by mk_norm_place. */
enum { MK_CORRECTION_BIAS, MK_TOKEN_EXPERTS, MK_ON_DEVICE, MK_FIRST_GAIN };
_Static_assert(MK_FIRST_GAIN + MK_NORM_PLACES <= MK_MAX_TABLES, "each gain is a table");

struct mk_device_layer {
    moekit_device *device;
    pthread_mutex_t loading;
    atomic_bool loaded;
    struct mk_uploaded weights;
    const struct mk_backend *backend;
    bool *on_device;       /* [experts] */
    bool split;            /* the CPU computes some experts */
    _Atomic int64_t *uses; /* [experts], from a profile, and counted under a budget of its own */
    struct mk_member
        *member; /* if a device cache holds its routed experts; none is `on_device` then */

    /* The portable back end's: all experts' codes have 4 bits, in groups of whole K-blocks. */
    bool four_bits;
    struct mk_cuda_weights cuda;
};

moekit_status mk_adopt_layer(moekit_layer *layer, moekit_error *error);
void mk_release_layer(moekit_layer *layer);

/* Does nothing the second time. After a failure it can be tried again. */
moekit_status mk_upload_layer(const moekit_layer *layer, moekit_error *error);

/* The same, and loads the CPU's experts unless a cache has them. */
moekit_status mk_load_layer(const moekit_layer *layer, moekit_error *error);

/* If `status` is a lack of memory, empties the layer's device cache, and says to try again. */
bool mk_made_way(const moekit_layer *layer, moekit_status status);

bool mk_device_holds(const moekit_layer *layer, int64_t expert);

/* Waits for the uploads that a device cache has started for the layer. */
moekit_status mk_await_uploads(const moekit_layer *layer, moekit_error *error);

#endif
