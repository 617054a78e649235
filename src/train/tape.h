#ifndef MK_TRAIN_TAPE_H
#define MK_TRAIN_TAPE_H

#include "layer/layer.h"
#include <moekit/train.h>

/* One pass of the experts, with its requests sorted. */
struct mk_record {
    const moekit_layer *layer;
    int64_t tokens, slots;
    bool routed_here; /* by the layer's router */
    bool shared;      /* the shared expert takes part */
    bool keeps;       /* the gate and up projections' outputs */

    float *x, *logits;
    int32_t *ids;
    float *weights[MK_CLASSES]; /* [tokens, slots], and [tokens] */

    /* As moekit_sort() gives them. Expert number `experts` is the shared one: its requests are the
     * tokens, in order. */
    int64_t *offsets, *requests;
    float *kept[MK_CLASSES][2]; /* by moekit_projection: [sorted requests, width] */
};

struct moekit_tape {
    bool recompute;
    uint64_t layer_identity; /* 0 while it is empty */
    int64_t experts;         /* `record.layer` may have been freed */
    struct mk_record record;
    struct mk_pages pages;
};

/* Refuses a layer that backward cannot go through. */
moekit_status mk_check_trainable(const moekit_layer *layer, moekit_error *error);

/* Refuses a tape that does not hold a pass of this many tokens. */
moekit_status mk_check_tape(const moekit_tape *tape, int64_t tokens, moekit_error *error);

/* mk_experts_on_cpu() for a layer with experts that are read in place. */
moekit_status mk_experts_in_place(const moekit_layer *layer, moekit_workspace *workspace,
                                  bool shared, const float *x, int64_t tokens, const int32_t *ids,
                                  const float *weights, int64_t slots, float *y,
                                  moekit_error *error);

#endif
