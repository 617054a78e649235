/* Training runs the experts in segments. A segment is a range of the sorted requests, gathered into
 * rows, and small enough to stay in the CPU's cache from one matmul to the next. Its results are
 * added to their tokens in sorted order, so they do not depend on where a segment ends. */
#ifndef MK_TRAIN_SEGMENT_H
#define MK_TRAIN_SEGMENT_H

#include "experts/permute.h"
#include "train/matmul_queue.h"
#include "train/saved_pass.h"

struct mk_segment_row {
    int64_t token;
    int64_t request; /* its index in the saved routing weights */
    int64_t batch;
};

struct mk_segment {
    const struct mk_saved_pass *saved;
    int threads;
    int64_t capacity; /* rows */
    struct mk_matmul_queue *matmuls;
    struct mk_lease lease;

    /* The current segment. Its experts are all of one kind, and each has one batch. */
    int kind;
    int64_t first; /* its start among the sorted requests of that kind */
    int64_t row_count, batch_count;
    struct mk_segment_row *rows;
    struct mk_batch *batches; /* their `first` counts the segment's rows */

    float *x, *out;        /* [capacity, the kind's width] */
    float *gate_up[2], *h; /* [capacity, intermediate_size] */
};

static inline int64_t mk_widest_expert(const moekit_layer *layer) {
    return mk_max(layer->info.intermediate_size, layer->info.shared_intermediate_size);
}

static inline const struct mk_expert_kind *mk_segment_kind(const struct mk_segment *segment) {
    return &segment->saved->layer->kinds[segment->kind];
}

/* Returns the segment's rows of a saved gate or up output. */
static inline float *mk_segment_kept(const struct mk_segment *segment, int projection) {
    return segment->saved->kept[segment->kind][projection] +
           segment->first * mk_segment_kind(segment)->intermediate_size;
}

void mk_segment_take(struct mk_segment *segment, const struct mk_saved_pass *saved,
                     moekit_workspace *workspace, struct mk_arena *arena);

typedef moekit_status mk_segment_callback(void *context, moekit_error *error);

/* Calls `callback` for each segment of the wanted kinds of expert, while its experts are in memory.
 * A cache counts this as a use by `tokens` tokens, unless that is 0. */
moekit_status mk_segment_run(struct mk_segment *segment, const bool wanted[MK_EXPERT_KINDS],
                             int64_t tokens, mk_segment_callback *callback, void *context,
                             moekit_error *error);

/* Copies each row's token from `by_token` to `rows`. Both have the kind's width. */
void mk_segment_gather(const struct mk_segment *segment, const float *by_token, float *rows);

/* Gathers `x`, and multiplies each row by the gate and up matrices of its expert. The forward pass
 * and a backward pass that recomputes both call this, so they get the same bits. */
moekit_status mk_segment_gate_up(const struct mk_segment *segment, float *const gate_up[2],
                                 moekit_error *error);

/* Computes `out` from `h`. */
moekit_status mk_segment_down(const struct mk_segment *segment, moekit_error *error);

/* Adds each row of `out` to its token's row, times its routing weight unless `weights` is NULL. */
void mk_segment_combine(const struct mk_segment *segment, const float *weights, float *by_token);

/* Computes each kind's y, as in struct mk_experts_io, from a sorted pass. It saves the gate and up
 * outputs in the pass if that keeps them. */
moekit_status mk_forward_in_segments(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                     float *const y[MK_EXPERT_KINDS], moekit_error *error);

/* The gradients that moekit_backward() wants from each kind of expert. `dx`, `dweights` and
 * `output_gains` may be NULL. The first two must otherwise start as zeros, and the last is added
 * to. */
struct mk_expert_gradients {
    float *dx[MK_EXPERT_KINDS], *dweights[MK_EXPERT_KINDS], *output_gains[MK_EXPERT_KINDS];
    moekit_matrix_gradient matrices[MK_EXPERT_KINDS][MK_PROJECTIONS]; /* all strides set */
    bool accumulate;
};

moekit_status mk_backward_in_segments(const struct mk_saved_pass *saved,
                                      moekit_workspace *workspace,
                                      const float *const dy[MK_EXPERT_KINDS],
                                      const struct mk_expert_gradients *gradients,
                                      moekit_error *error);

#endif
