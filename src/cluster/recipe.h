/* How a server comes to compute the same experts as the leader's layer.
 *
 * The leader's layer may come from a checkpoint, whole or bare, or from a host's graph. The server
 * takes only the matrices from its own copy of the model. A recipe brings the rest: the activation,
 * the norm of each output, and which scales and biases count. The server then reports facts about
 * what it made, which must be those of the leader's own matrices. */
#ifndef MK_CLUSTER_RECIPE_H
#define MK_CLUSTER_RECIPE_H

#include "cluster/protocol.h"
#include "layer/layer.h"

/* It is followed by a struct for each matrix, and by the output norm's gain. */
struct mk_recipe {
    int64_t index, experts, top_k, width;
    int64_t first, end; /* the server's share */
    moekit_precision precision;
    moekit_quantize quantize;
    char isa[MK_NAME_BYTES];
    bool sends_floats; /* since the ranks' instruction sets differ */

    bool limit_after_activation, weight_on_input;
    moekit_activation activation;
    float limit, alpha, gate_cap, up_cap;

    bool has_norm, gain_first;
    float epsilon, gain_offset;
    int64_t gain_rows;
};

struct mk_layer_facts {
    int64_t intermediate_size;
    moekit_format formats[MK_PROJECTIONS];
    uint32_t forms; /* how tokens and sums travel */
    uint64_t checksum;
    int64_t quantize; /* which a packed file may have chosen */
    uint64_t imatrix; /* as in mk_packed_header */
};

int64_t mk_recipe_bytes(const moekit_layer *layer);

/* Fills in all but the share. */
void mk_recipe_write(const moekit_layer *layer, const struct mk_description *description,
                     struct mk_recipe *recipe);

/* Turns the description of a model's layer into that of a server's share of its routed experts.
 * `recipe` has `bytes` bytes, and must last until the layer is made. */
moekit_status mk_recipe_apply(const struct mk_recipe *recipe, int64_t bytes,
                              struct mk_description *description, moekit_error *error);

/* Hashes a few rows of the experts `first` to `end`, which tells two models apart. */
moekit_status mk_sample_experts(const struct mk_description *description, int64_t first,
                                int64_t end, uint64_t *checksum, moekit_error *error);

struct mk_layer_facts mk_layer_facts(const moekit_layer *layer, uint64_t checksum);

/* Names the first difference. */
moekit_status mk_compare_facts(const struct mk_layer_facts *server,
                               const struct mk_layer_facts *leader, moekit_error *error);

#endif
