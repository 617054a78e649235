/* The experts in waves: a wave is a run of sorted requests, gathered into rows and small enough to
 * stay in the cache from one product to the next. Its results add up by token in sorted order, so
 * no bit depends on where a wave ends. */
#ifndef MK_TRAIN_SEGMENT_H
#define MK_TRAIN_SEGMENT_H

#include "experts/permute.h"
#include "train/matmul_queue.h"
#include "train/saved_pass.h"

struct mk_segment_row {
    int64_t token;
    int64_t request; /* its place in the record's weights */
    int64_t batch;
};

struct mk_segment {
    const struct mk_saved_pass *saved;
    int threads;
    int64_t capacity; /* rows */
    struct mk_matmul_queue *matmuls;
    struct mk_lease lease;

    /* The present wave. Its experts are of one class, and each has one batch. */
    int kind;
    int64_t first; /* of its class's sorted requests */
    int64_t row_count, batch_count;
    struct mk_segment_row *rows;
    struct mk_batch *batches; /* whose `first` counts the wave's rows */

    float *x, *out;        /* [capacity, hidden] */
    float *gate_up[2], *h; /* [capacity, intermediate_size] */
};

static inline int64_t mk_widest_expert(const moekit_layer *layer) {
    return mk_max(layer->info.intermediate_size, layer->info.shared_intermediate_size);
}

static inline const struct mk_expert_kind *mk_segment_kind(const struct mk_segment *segment) {
    return &segment->saved->layer->kinds[segment->kind];
}

/* The wave's part of what the record keeps. */
static inline float *mk_segment_kept(const struct mk_segment *segment, int projection) {
    return segment->saved->kept[segment->kind][projection] +
           segment->first * mk_segment_kind(segment)->intermediate_size;
}

void mk_segment_take(struct mk_segment *segment, const struct mk_saved_pass *saved,
                     moekit_workspace *workspace, struct mk_arena *arena);

typedef moekit_status mk_segment_callback(void *context, moekit_error *error);

/* Calls `callback` for each wave of the wanted classes, while its experts are in memory. `tokens`
 * teach a cache, unless they are 0. */
moekit_status mk_segment_run(struct mk_segment *segment, const bool wanted[MK_EXPERT_KINDS],
                             int64_t tokens, mk_segment_callback *callback, void *context,
                             moekit_error *error);

/* rows[i] = by_token[row i's token], both `hidden` wide. */
void mk_segment_gather(const struct mk_segment *segment, const float *by_token, float *rows);

/* Gathers `x`, and multiplies each row by the gate and up matrices of its expert. The forward pass
 * and a backward pass that recomputes both call this, so they get the same bits. */
moekit_status mk_segment_gate_up(const struct mk_segment *segment, float *const gate_up[2],
                                 moekit_error *error);

/* Computes `out` from `h`. */
moekit_status mk_segment_down(const struct mk_segment *segment, moekit_error *error);

/* Adds each row of `out` to its token's, times its request's weight unless `weights` is NULL. */
void mk_segment_combine(const struct mk_segment *segment, const float *weights, float *by_token);

/* y from a sorted record, which gets the outputs that it keeps. */
moekit_status mk_forward_in_segments(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                     float *y, moekit_error *error);

/* What moekit_backward() wants of the experts. The first two may be NULL, and must start as zeros.
 */
struct mk_expert_gradients {
    float *dx, *dweights[MK_EXPERT_KINDS];
    moekit_matrix_gradient matrices[MK_EXPERT_KINDS][MK_PROJECTIONS]; /* completed */
    bool accumulate;
};

moekit_status mk_backward_in_segments(const struct mk_saved_pass *saved,
                                      moekit_workspace *workspace, const float *dy,
                                      const struct mk_expert_gradients *gradients,
                                      moekit_error *error);

#endif
