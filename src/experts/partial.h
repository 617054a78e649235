/* A pass of a shard's experts, which stops short of a token's result. It stores parts of the sum,
 * and whoever adds those up in order gets the bits of the whole layer. */
#ifndef MK_EXPERTS_PARTIAL_H
#define MK_EXPERTS_PARTIAL_H

#include "layer/layer.h"

/* The weighed outputs of some of a token's requests. */
struct mk_sum {
    uint8_t *values; /* [hidden] floats, but doubles in reference precision; may be unaligned */
    bool narrow;     /* bf16 in place of floats */
};

struct mk_partial {
    /* The first tokens are the caller's own, and they alone may take the shared expert. */
    const float *x;
    int64_t own_tokens;
    bool shared;

    /* The others come in a form that `unpack` knows. In reference precision that is floats. */
    const void **remote_tokens;
    int64_t remote_count;
    void (*unpack)(const moekit_layer *layer, const void *remote, const struct mk_activations *rows,
                   int64_t row);

    int64_t top_k;
    int32_t *ids; /* [all tokens, top_k]: experts that the layer holds, or -1 */
    float *weights;
    int32_t *request_sums; /* the sum that each of those adds to */
    int32_t *shared_sums;  /* [own_tokens]: the same for the shared expert */
    struct mk_sum *sums;
    int64_t sum_count;
};

/* Takes all tokens at once, so the caller bounds their number. */
moekit_status mk_experts_partial(const moekit_layer *layer, moekit_workspace *workspace,
                                 const struct mk_partial *partial, moekit_error *error);

/* What that does in reference precision. */
moekit_status mk_partial_reference(const moekit_layer *layer, moekit_workspace *workspace,
                                   const struct mk_partial *partial, moekit_error *error);

#endif
