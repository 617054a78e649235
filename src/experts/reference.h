/* The definition of the experts, which the fast paths are tested against:
 *
 *     expert(x) = down * activation(gate * x, up * x)
 *     y[t]      = the sum over k of weights[t, k] * expert number ids[t, k] (x[t])
 *                 + shared_weight[t] * the shared expert (x[t])
 *
 * It adds in double, by ascending expert id, and decodes the stored weights on every call. It
 * shares no sort, weight layout or kernel with the fast paths. */
#ifndef MK_EXPERTS_REFERENCE_H
#define MK_EXPERTS_REFERENCE_H

#include "layer/layer.h"

struct mk_reference_input {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    const float *x; /* [tokens, hidden] */
    int64_t tokens, top_k;
    const int32_t *ids;   /* [tokens, top_k] */
    const float *weights; /* [tokens, top_k] */
    bool shared;          /* whether the shared expert takes part */
};

/* Adds the formula's terms to sums[tokens, hidden]. */
moekit_status mk_reference_add(const struct mk_reference_input *input, double *sums,
                               moekit_error *error);

/* Computes y[tokens, hidden], which may be x. */
moekit_status mk_reference_experts(const struct mk_reference_input *input, float *y,
                                   moekit_error *error);

#endif
