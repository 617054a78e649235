#ifndef MK_TESTS_MLP_SUPPORT_H
#define MK_TESTS_MLP_SUPPORT_H

#include "mlp/model.h"
#include "support.h"

static inline void release_mlp(void *mlp) { moekit_mlp_free(mlp); }

static inline moekit_mlp_spec small_spec(void) {
    return (moekit_mlp_spec){sizeof(moekit_mlp_spec), .input = 7,   .hidden = 11, .output = 3,
                             .hidden_layers = 1,      .experts = 3, .top_k = 2};
}

/* The same for a spec every time, with no gain of 1 or shift of 0. It lasts until the test ends. */
static inline moekit_mlp *mlp_of(moekit_mlp_spec spec, moekit_options options) {
    moekit_mlp *mlp;
    OK(moekit_mlp_create(&spec, 5, &options, &mlp, &failure));
    for (int64_t i = 0; i < mk_mlp_floats(&spec); i++) mlp->values[i] += (float)(i % 5 - 2) / 16;
    return at_end(mlp, release_mlp);
}

#endif
