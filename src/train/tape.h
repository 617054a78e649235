#ifndef MK_TRAIN_TAPE_H
#define MK_TRAIN_TAPE_H

#include "train/saved_pass.h"
#include <moekit/train.h>

struct moekit_tape {
    bool recompute;
    uint64_t layer_identity; /* 0 while it is empty */
    int64_t experts;         /* `saved.layer` may have been freed */
    struct mk_saved_pass saved;
    struct mk_pages pages;
};

/* Refuses a layer that backward cannot go through. */
moekit_status mk_check_trainable(const moekit_layer *layer, moekit_error *error);

/* Refuses a tape that does not hold a pass of this many tokens. */
moekit_status mk_check_tape(const moekit_tape *tape, int64_t tokens, moekit_error *error);

#endif
