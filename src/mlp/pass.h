/* What the forward and the backward pass have in common. Requests are sorted by expert, and a
 * position is an index in that order. The experts take them one segment at a time, and a segment
 * goes through their linear layers by depth. */
#ifndef MK_MLP_PASS_H
#define MK_MLP_PASS_H

#include "experts/permute.h"
#include "matmul/strided_gemm.h"
#include "mlp/model.h"

/* The routing of some tokens. No slot is empty. */
struct mk_mlp_routes {
    int64_t tokens;
    float *logits;                           /* [tokens, experts] */
    int32_t *ids;                            /* [tokens, top_k] */
    float *weights;                          /* [tokens, top_k] */
    int64_t *offsets, *requests, *positions; /* as moekit_sort() gives them */
    float *outputs;                          /* [positions, output], not weighted */
};

void mk_mlp_routes_carve(struct mk_mlp_routes *routes, const moekit_mlp_spec *spec, int64_t tokens,
                         struct mk_arena *arena);

/* The experts' activations for `capacity` positions from `first` on. */
struct mk_mlp_activations {
    int64_t first, capacity;
    float *inputs;          /* [capacity, input] */
    float *normed, *active; /* [norms, capacity, hidden] */
    float *scales;          /* [norms, capacity] */
};

void mk_mlp_activations_carve(struct mk_mlp_activations *activations, const moekit_mlp_spec *spec,
                              int64_t capacity, struct mk_arena *arena);

/* These give the size of the routes per token, and of the activations per position. */
int64_t mk_mlp_routes_bytes(const moekit_mlp_spec *spec);
int64_t mk_mlp_activations_bytes(const moekit_mlp_spec *spec);

struct mk_mlp_segment {
    const moekit_mlp *mlp;
    moekit_workspace *workspace;
    const struct mk_mlp_routes *routes;
    const float *x;
    int64_t begin, end; /* positions */
    struct mk_mlp_activations activations;
    struct mk_gemm *gemms; /* room for at least one per expert */
    int64_t depth;
};

/* Returns the most positions in a segment. Gradients are added segment by segment, so this must not
 * depend on the number of threads. */
int64_t mk_mlp_segment_capacity(const moekit_mlp_spec *spec, int64_t positions);

/* An expert's positions within a segment. There may be none. */
struct mk_mlp_batch {
    int64_t first;
    struct mk_mlp_linear linear; /* at the segment's depth */
    struct mk_linear_shape shape;
};

struct mk_mlp_batch mk_mlp_batch(const struct mk_mlp_segment *segment, int64_t expert);

/* Returns the norm, at the segment's depth, of the expert that has this position. */
struct mk_layer_norm mk_mlp_norm_at(const struct mk_mlp_segment *segment, int64_t position);

/* Returns a position's row in `normed`, `active` and `scales`, at the segment's depth. */
static inline int64_t mk_mlp_row(const struct mk_mlp_segment *segment, int64_t position) {
    return segment->depth * segment->activations.capacity + position - segment->activations.first;
}

/* Returns a position's input to the linear layer at the segment's depth. */
float *mk_mlp_linear_input(const struct mk_mlp_segment *segment, int64_t position);

/* Fills the segment's activations, and its part of `outputs` unless that is NULL. */
moekit_status mk_mlp_run_experts(struct mk_mlp_segment *segment, float *outputs,
                                 moekit_error *error);

/* Returns the threads for a loop over that many floats. A short loop is not worth waking the
 * workers for. */
int mk_mlp_threads(const moekit_mlp *mlp, const moekit_workspace *workspace, int64_t floats);

#endif
