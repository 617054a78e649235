/* The experts in waves: a wave is a run of sorted requests, gathered into rows and small enough to
 * stay in the cache from one product to the next. Its results add up by token in sorted order, so
 * no bit depends on where a wave ends. */
#ifndef MK_TRAIN_WAVES_H
#define MK_TRAIN_WAVES_H

#include "layer/pass.h"
#include "train/products.h"
#include "train/record.h"

struct mk_wave_row {
    int64_t token;
    int64_t request; /* its place in the record's weights */
    int64_t batch;
};

struct mk_waves {
    const struct mk_record *record;
    int threads;
    int64_t capacity; /* rows */
    struct mk_products *products;
    struct mk_claim claim;

    /* The present wave. Its experts are of one class, and each has one batch. */
    int class;
    int64_t first; /* of its class's sorted requests */
    int64_t row_count, batch_count;
    struct mk_wave_row *rows;
    struct mk_batch *batches; /* whose `first` counts the wave's rows */

    float *x, *out;        /* [capacity, hidden] */
    float *gate_up[2], *h; /* [capacity, width] */
};

static inline int64_t mk_widest_expert(const moekit_layer *layer) {
    return mk_max(layer->info.width, layer->info.shared_width);
}

static inline const struct mk_expert_class *mk_wave_class(const struct mk_waves *waves) {
    return &waves->record->layer->classes[waves->class];
}

/* The wave's part of what the record keeps. */
static inline float *mk_wave_kept(const struct mk_waves *waves, int projection) {
    return waves->record->kept[waves->class][projection] +
           waves->first * mk_wave_class(waves)->width;
}

void mk_waves_take(struct mk_waves *waves, const struct mk_record *record,
                   moekit_workspace *workspace, struct mk_arena *arena);

typedef moekit_status mk_wave_step(void *context, moekit_error *error);

/* Calls `step` for each wave of the wanted classes, while its experts are in memory. `tokens`
 * teach a cache, unless they are 0. */
moekit_status mk_waves_run(struct mk_waves *waves, const bool wanted[MK_CLASSES], int64_t tokens,
                           mk_wave_step *step, void *context, moekit_error *error);

/* rows[i] = by_token[row i's token], both `hidden` wide. */
void mk_wave_gather(const struct mk_waves *waves, const float *by_token, float *rows);

/* Projections `first` to `last` of each row's expert; `outputs` starts with the first's. */
moekit_status mk_wave_project(const struct mk_waves *waves, int first, int last,
                              const float *inputs, float *const *outputs, moekit_error *error);

/* Adds each row of `out` to its token's, times its request's weight unless `weights` is NULL. */
void mk_wave_combine(const struct mk_waves *waves, const float *weights, float *by_token);

/* y from a sorted record, which gets the outputs that it keeps. */
moekit_status mk_forward_in_waves(const struct mk_record *record, moekit_workspace *workspace,
                                  float *y, moekit_error *error);

/* What moekit_backward() wants of the experts. The first two may be NULL, and must start as zeros.
 */
struct mk_expert_gradients {
    float *dx, *dweights[MK_CLASSES];
    moekit_matrix_gradient matrices[MK_CLASSES][MK_PROJECTIONS]; /* completed */
    bool accumulate;
};

moekit_status mk_backward_in_waves(const struct mk_record *record, moekit_workspace *workspace,
                                   const float *dy, const struct mk_expert_gradients *gradients,
                                   moekit_error *error);

#endif
