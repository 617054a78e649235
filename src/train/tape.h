#ifndef MK_TRAIN_TAPE_H
#define MK_TRAIN_TAPE_H

#include "experts/wrapper.h"
#include "train/saved_pass.h"
#include <moekit/train.h>

struct moekit_tape {
    bool recompute;
    uint64_t layer_identity; /* 0 while the tape is empty */
    int64_t experts;         /* a copy, since `saved.layer` may have been freed */
    struct mk_saved_pass saved;
    struct mk_wrapper wrapper; /* if the layer is wrapped */
    struct mk_pages pages;
};

/* Refuses a layer that has no backward pass. */
moekit_status mk_check_trainable(const moekit_layer *layer, moekit_error *error);

/* Refuses a tape that does not hold a pass of this many tokens. */
moekit_status mk_check_tape(const moekit_tape *tape, int64_t tokens, moekit_error *error);

#endif
