#ifndef MK_TRAIN_SAVED_PASS_H
#define MK_TRAIN_SAVED_PASS_H

#include "layer/layer.h"

/* What is saved of one forward pass of the experts, with its requests sorted. */
struct mk_saved_pass {
    const moekit_layer *layer;
    int64_t tokens, top_k;
    bool routed_here; /* the layer's router chose the experts */
    bool shared;      /* the shared expert takes part */
    bool keeps;       /* the gate and up projections' outputs are saved */

    float *x[MK_EXPERT_KINDS]; /* each kind's input; one array unless the layer is wrapped */
    float *logits;
    int32_t *ids;
    float *weights[MK_EXPERT_KINDS]; /* [tokens, top_k], and [tokens] */

    /* These are as moekit_sort() gives them. Expert number `experts` is the shared one, whose
     * requests are the tokens in order. */
    int64_t *offsets, *requests;

    /* The gate and up outputs, each [sorted requests, intermediate size]. */
    float *kept[MK_EXPERT_KINDS][2];
};

/* The functions below fill a saved pass whose layer, sizes and flags are set. This one takes its
 * arrays. */
void mk_saved_pass_take(void *saved, struct mk_arena *arena);

/* Copies each kind's input. Either may be NULL. */
void mk_saved_pass_copy_input(const struct mk_saved_pass *saved,
                              const float *const x[MK_EXPERT_KINDS]);

/* Copies the caller's routing. The layer's own router writes to the arrays directly. */
void mk_saved_pass_copy_routing(const struct mk_saved_pass *saved, const int32_t *ids,
                                const float *weights);

moekit_status mk_saved_pass_sort(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                 moekit_error *error);

#endif
