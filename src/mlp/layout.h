/* Where each parameter lies in a model's one array of floats. Gradients and AdamW's moments are
 * arrays of the same layout, and so is the data of a saved file. */
#ifndef MK_MLP_LAYOUT_H
#define MK_MLP_LAYOUT_H

#include "base/error.h"
#include <moekit/mlp.h>

/* Refuses sizes that make no model or are past the limits, and fills in the default epsilon. The
 * spec is then called completed. */
moekit_status mk_mlp_spec_complete(moekit_mlp_spec *spec, moekit_error *error);

/* The functions below need a completed spec. */

/* A linear layer and the LayerNorm after it, as offsets into the array. The router and an expert's
 * last linear layer have no norm. */
struct mk_mlp_linear {
    int64_t rows, columns;
    int64_t weight, bias, gain, shift;
};

/* Returns the depth of an expert's last linear layer, which is also its number of norms. */
static inline int64_t mk_mlp_last(const moekit_mlp_spec *spec) { return spec->hidden_layers + 1; }

struct mk_mlp_linear mk_mlp_router(const moekit_mlp_spec *spec);
struct mk_mlp_linear mk_mlp_linear(const moekit_mlp_spec *spec, int64_t expert, int64_t depth);

int64_t mk_mlp_floats(const moekit_mlp_spec *spec);
int64_t mk_mlp_expert_floats(const moekit_mlp_spec *spec);

enum mk_mlp_role { MK_MLP_WEIGHT, MK_MLP_BIAS, MK_MLP_GAIN, MK_MLP_SHIFT, MK_MLP_ROLES };

struct mk_mlp_tensor {
    moekit_mlp_parameter parameter; /* without its arrays */
    enum mk_mlp_role role;
    struct mk_mlp_linear linear;
    int64_t place;
};

int64_t mk_mlp_tensor_count(const moekit_mlp_spec *spec);

/* Tensors are numbered in the order in which they lie in the array. */
struct mk_mlp_tensor mk_mlp_tensor(const moekit_mlp_spec *spec, int64_t index);

/* Returns -1 if there is no tensor of that name. */
int64_t mk_mlp_tensor_index(const moekit_mlp_spec *spec, const char *name);

/* Refuses an array with a value that is not finite, and names the first such tensor. */
moekit_status mk_mlp_check_finite(const moekit_mlp_spec *spec, const float *array,
                                  moekit_error *error);

#endif
