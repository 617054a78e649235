/* A few tokens of a comparison with the right layer's intermediate results, from which a mistaken
 * layer's output is quick to make. */
#ifndef MK_CLI_CHECK_SAMPLE_H
#define MK_CLI_CHECK_SAMPLE_H

#include "check/comparison.h"

enum { SAMPLED_TOKENS = 15 };

struct sample {
    const struct comparison *comparison;
    const moekit_layer *layer;
    moekit_options options; /* the layer's */
    moekit_workspace *workspace;
    int64_t count, hidden, top_k;
    int64_t tokens[SAMPLED_TOKENS]; /* their places in the input */
    bool linear;                    /* each routed expert adds its weight times a fixed output */
    bool has_shared_part;           /* the output is the routed part plus a shared expert's */

    float *x, *theirs;      /* [count, hidden] */
    int32_t *ids;           /* [count, top_k] */
    float *weights;         /* [count, top_k] */
    float *by_slot;         /* [count, top_k, hidden]: those fixed outputs, if `linear` */
    float *routed, *shared; /* [count, hidden]: the right output's parts, or all of it and zeros */

    /* Scratch for making a mistake. The sizes are those above, or as noted. */
    float *y;
    int32_t *other_ids;
    float *other_weights;
    float *scores, *selection_scores; /* [experts] */
    int64_t *offsets;                 /* [experts + 1] */
    float *gate_up, *activated;       /* [2 * intermediate size] */
    float *row;                       /* [hidden] */
    struct mk_pages pages;
};

/* Takes tokens evenly from the first `among` of the comparison's worst. `layer` is the right layer,
 * on the CPU. Free the sample's pages whether this succeeds or not. */
moekit_status sample_take(struct sample *sample, const struct comparison *comparison,
                          const moekit_layer *layer, int64_t among, moekit_error *error);

/* Sets `y` to the right output. */
void sample_reset(const struct sample *sample);

/* Sets token i of `y` to what its experts give under these routing weights. */
moekit_status sample_combine(const struct sample *sample, int64_t i, const float *weights,
                             moekit_error *error);

/* The median relative error of their output, if `y` is the truth. */
double sample_error(const struct sample *sample);

#endif
