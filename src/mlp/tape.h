#ifndef MK_MLP_TAPE_H
#define MK_MLP_TAPE_H

#include "mlp/pass.h"

struct moekit_mlp_tape {
    bool recompute;
    int64_t serial, steps; /* the model's at that pass; serial is 0 if the tape is empty */
    moekit_mlp_spec spec;
    struct mk_pages pages;
    struct mk_mlp_routes routes;
    float *x;
    struct mk_mlp_activations activations; /* empty with `recompute` */
};

/* Makes room for a pass, and copies its input. */
moekit_status mk_mlp_tape_prepare(moekit_mlp_tape *tape, const moekit_mlp_spec *spec,
                                  const float *x, int64_t tokens, moekit_error *error);

/* Refuses an empty tape, and one of another number of tokens. */
moekit_status mk_mlp_check_tape(const moekit_mlp_tape *tape, int64_t tokens, moekit_error *error);

#endif
