/* A layer's RMS norms, as moekit_norm defines them, and their backward pass. */
#ifndef MK_LAYER_NORM_H
#define MK_LAYER_NORM_H

#include "layer/description.h"

struct mk_norm {
    int64_t width; /* 0 if the layer has no such norm */
    float epsilon, gain_offset;
    bool gain_first;
    int64_t gain_rows; /* 0 if the gain is 1 */
    moekit_strided_view gain;
    float *decoded; /* holds the gain, unless that is read in place */
};

/* With `in_place`, the gain is read from the caller's memory at each call instead of copied. */
moekit_status mk_norm_create(struct mk_norm *norm, const struct mk_norm_source *source,
                             int64_t width, bool in_place, moekit_error *error);

void mk_norm_free(struct mk_norm *norm);

/* Returns the row of the gain that an expert's output uses. */
static inline int64_t mk_gain_row(const struct mk_norm *norm, int64_t expert) {
    return norm->gain_rows > 1 ? expert : 0;
}

/* Normalises one vector. `out` may be v. */
void mk_norm_apply(const struct mk_norm *norm, int64_t expert, const float *v, float *out);

/* The same for [rows, width], with the first row of the gain. */
void mk_norm_rows(const struct mk_norm *norm, int threads, const float *v, int64_t rows,
                  float *out);

/* On entry `d` is the gradient of mk_norm_apply()'s result, and on return that of v. `dgain` gets
 * this vector's term of the gain's gradient. No two arrays overlap. */
void mk_norm_backward(const struct mk_norm *norm, int64_t expert, const float *v, float *d,
                      float *dgain);

#endif
