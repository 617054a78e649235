/* The functions through which a leader's layer reaches the experts that other ranks hold.
 * src/cluster provides them, so that this folder does not depend on that one. */
#ifndef MK_LAYER_REMOTE_H
#define MK_LAYER_REMOTE_H

#include "layer/description.h"

struct mk_experts_io;

/* The arguments of moekit_grouped_matmul(), once they have been checked. */
struct mk_grouped_io {
    moekit_projection projection;
    bool raw; /* leave out the matrices' factors and biases */
    const float *x;
    const int64_t *offsets;
    float *y;
};

struct mk_remote {
    /* The steps of making a layer. The first sets its `shard` and its `remote`, and the second has
     * the servers make theirs. A layer with a `remote` must be released, even after a failure. */
    moekit_status (*divide)(moekit_layer *layer, moekit_error *error);
    moekit_status (*adopt)(moekit_layer *layer, const struct mk_description *description,
                           moekit_error *error);
    void (*release)(moekit_layer *layer);

    /* These do the leader's own part of the work too, while the servers do theirs. */
    moekit_status (*load)(const moekit_layer *layer, moekit_experts_part part, moekit_error *error);
    moekit_status (*experts)(const moekit_layer *layer, moekit_workspace *workspace,
                             const struct mk_experts_io *io, moekit_error *error);
    moekit_status (*grouped_matmul)(const moekit_layer *layer, moekit_workspace *workspace,
                                    const struct mk_grouped_io *io, moekit_error *error);

    /* Sets the flags of the servers' experts. */
    moekit_status (*resident)(const moekit_layer *layer, bool *resident, moekit_error *error);
};

/* A moekit_cluster begins with a pointer to its functions. */
static inline const struct mk_remote *mk_remote_of(const moekit_cluster *cluster) {
    return *(const struct mk_remote *const *)cluster;
}

#endif
