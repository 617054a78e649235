#ifndef MK_MLP_MODEL_H
#define MK_MLP_MODEL_H

#include "mlp/layout.h"
#include "options/settings.h"
#include "os/pages.h"

struct moekit_mlp {
    moekit_mlp_spec spec;
    moekit_routing routing;
    struct mk_settings settings;
    int64_t serial; /* unique among the models that this process has made */
    int64_t steps;  /* of AdamW */

    /* Inference never touches the gradients and moments, so they take no memory until training
     * does. */
    struct mk_pages pages;
    float *values, *gradients, *means, *squares;
};

/* Allocates a model of zeros from a completed spec. */
moekit_status mk_mlp_allocate(const moekit_mlp_spec *spec, const moekit_options *options,
                              moekit_mlp **mlp, moekit_error *error);

#endif
