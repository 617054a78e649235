/* The definition of the experts, which the fast paths are tested against:
 *
 *     expert(x) = down * activation(gate * x, up * x)
 *     y[t]      = the sum over k of weights[t, k] * expert number ids[t, k] (x[t])
 *                 + shared_weight[t] * the shared expert (x[t])
 *
 * An output norm applies to expert(x). With the weight on the input, a routed term is
 * expert(weights[t, k] * x[t]). The steps around the experts are in wrapper.h.
 *
 * It adds in double, by ascending expert id, and decodes the stored weights on every call. It
 * shares no sort, weight layout or kernel with the fast paths. */
#ifndef MK_EXPERTS_REFERENCE_H
#define MK_EXPERTS_REFERENCE_H

#include "layer/layer.h"

/* Adds the formula's terms for one kind of expert to sums[tokens, its width]. */
moekit_status mk_reference_add(const moekit_layer *layer, moekit_workspace *workspace,
                               const struct mk_experts_io *io, int kind, double *sums,
                               moekit_error *error);

/* Computes each y that is not NULL. It may be x. */
moekit_status mk_reference_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                   const struct mk_experts_io *io, moekit_error *error);

#endif
