/* A partial pass runs only the experts of one shard, for MPI. It stores partial sums instead of y.
 * Adding the partial sums of all shards in order gives the same bits as the whole layer. */
#ifndef MK_EXPERTS_PARTIAL_H
#define MK_EXPERTS_PARTIAL_H

#include "layer/layer.h"

/* A partial sum: the weighted outputs of some of a token's requests. */
struct mk_sum {
    uint8_t *values; /* [width] floats, or doubles in reference precision; may be unaligned */
    bool narrow;     /* the values are bf16 */
};

struct mk_partial {
    /* The first tokens are this rank's own. Only they may use the shared expert, and of their
     * outputs only a wrapped layer's shared y is written. Their routing is in `ids` and `weights`
     * below. */
    struct mk_experts_io own;

    /* The rest come from other ranks, in a form that `unpack` reads. In reference precision that is
     * floats. */
    const void **remote_tokens;
    int64_t remote_count;
    void (*unpack)(const moekit_layer *layer, const void *remote, const struct mk_activations *rows,
                   int64_t row);

    int32_t *ids; /* [all tokens, top_k]: experts that the layer holds, or -1 */
    float *weights;
    int32_t *request_sums; /* the index of the sum that each of those adds to */
    int32_t *shared_sums;  /* [own tokens]: the same for the shared expert, unless wrapped */
    struct mk_sum *sums;
    int64_t sum_count;
};

/* Takes all tokens as one chunk, so the caller must bound their number. */
moekit_status mk_experts_partial(const moekit_layer *layer, moekit_workspace *workspace,
                                 const struct mk_partial *partial, moekit_error *error);

/* The same in reference precision. mk_experts_partial() calls this. */
moekit_status mk_partial_reference(const moekit_layer *layer, moekit_workspace *workspace,
                                   const struct mk_partial *partial, moekit_error *error);

#endif
