/* Layers with all their gradients, and a training step on them. */
#ifndef MK_TESTS_TRAIN_SUPPORT_H
#define MK_TESTS_TRAIN_SUPPORT_H

#include "support.h"

enum { TARGETS = 10, ROUTER = 0, SHARED_ROUTER = 4, NORMS = 6 };

/* A layer's matrices in the order of moekit_gradients. */
struct model {
    moekit_layer_spec spec;
    moekit_routing routing;
    moekit_matrix *matrices[TARGETS];
    const moekit_matrix *gains[NORMS];
    int64_t hidden;
};

int64_t count_of(const struct model *m, int target);

struct model *model_from(moekit_layer_spec spec);

/* Every matrix has f32 weights and a bias of its own. */
struct model *float_model(struct preset preset);

moekit_layer *trainable(const struct model *m, moekit_options options);

moekit_tape *new_tape(bool recompute);

/* The loss is y . dy + logits . dlogits. With `ids` the routing is given. */
struct batch {
    int64_t tokens, top_k;
    float *x, *dy, *dlogits, *weights;
    int32_t *token_ids, *ids;
};

struct batch batch_for(const struct model *m, int64_t tokens);

/* With empty slots and repeats, and nothing for the last expert. */
struct batch routed_batch(const struct model *m, int64_t tokens);

/* All gradients as one list: x, the routing weights, each target's weights and bias, and the norms'
 * gains. */
enum { FIRST_GAIN = 2 + 2 * TARGETS, ARRAYS = FIRST_GAIN + NORMS, ALL = (1 << ARRAYS) - 1 };

struct result {
    float *y, *arrays[ARRAYS];
    int64_t counts[ARRAYS];
    moekit_gradients gradients;
};

moekit_matrix_gradient *target_in(moekit_gradients *g, int target);

/* The arrays start as noise. */
struct result room_for(const struct model *m, struct batch b, unsigned wanted);

moekit_status forward(const moekit_layer *layer, moekit_tape *tape, struct batch b, float *y);

moekit_status backward(const moekit_layer *layer, const moekit_tape *tape, struct batch b,
                       moekit_gradients gradients);

float *plain_forward(const moekit_layer *layer, struct batch b, int64_t hidden);

struct result step(const struct model *m, const moekit_layer *layer, struct batch b, bool recompute,
                   unsigned wanted);

struct result reference_step(const struct model *m, struct batch b, unsigned wanted);

/* A tolerance of 0 wants the same bits. A lone number may be a sum that nearly cancels. */
void check_result(struct result got, struct result want, double tolerance);

extern const struct preset tiny, awkward; /* the second fills no tile evenly */

#endif
