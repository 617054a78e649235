/* What the forward and the backward pass share. Requests are sorted by expert, and a position is a
 * place in that order. The experts take them a span at a time, one depth after another. */
#ifndef MK_MLP_PASS_H
#define MK_MLP_PASS_H

#include "experts/permute.h"
#include "matmul/strided_gemm.h"
#include "mlp/model.h"

/* Of some tokens. Every slot is filled. */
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

/* Their sizes for one token and one position. */
int64_t mk_mlp_routes_bytes(const moekit_mlp_spec *spec);
int64_t mk_mlp_activations_bytes(const moekit_mlp_spec *spec);

struct mk_mlp_segment {
    const moekit_mlp *mlp;
    moekit_workspace *workspace;
    const struct mk_mlp_routes *routes;
    const float *x;
    int64_t begin, end; /* positions */
    struct mk_mlp_activations activations;
    struct mk_gemm *gemms; /* room for one for each expert, at least */
    int64_t depth;
};

/* The most positions in a span. It depends on no thread count, since gradients add up by span. */
int64_t mk_mlp_segment_capacity(const moekit_mlp_spec *spec, int64_t positions);

/* An expert's positions within a span; it may have none. */
struct mk_mlp_batch {
    int64_t first;
    struct mk_mlp_map map; /* at the span's depth */
    struct mk_linear_shape shape;
};

struct mk_mlp_batch mk_mlp_batch(const struct mk_mlp_segment *segment, int64_t expert);

/* The norm at the span's depth of the expert at a position. */
struct mk_layer_norm mk_mlp_norm_at(const struct mk_mlp_segment *segment, int64_t position);

/* Counts the rows of `normed`, `active` and `scales`, at the span's depth. */
static inline int64_t mk_mlp_row(const struct mk_mlp_segment *segment, int64_t position) {
    return segment->depth * segment->activations.capacity + position - segment->activations.first;
}

/* What the map at the span's depth takes. */
float *mk_mlp_map_input(const struct mk_mlp_segment *segment, int64_t position);

/* Fills the span's activations, and its part of `outputs` unless that is NULL. */
moekit_status mk_mlp_run_experts(struct mk_mlp_segment *segment, float *outputs,
                                 moekit_error *error);

/* For a loop over that many floats: few are not worth waking the workers for. */
int mk_mlp_threads(const moekit_mlp *mlp, const moekit_workspace *workspace, int64_t floats);

#endif
