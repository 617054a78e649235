#ifndef MK_CHECKPOINT_GGUF_H
#define MK_CHECKPOINT_GGUF_H

#include "checkpoint/checkpoint.h"

/* `path` may be any part of a split model. */
moekit_status mk_gguf_open(struct mk_checkpoint *checkpoint, const char *path, moekit_error *error);

#endif
