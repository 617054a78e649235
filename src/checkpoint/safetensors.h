#ifndef MK_CHECKPOINT_SAFETENSORS_H
#define MK_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/checkpoint.h"

/* Adds one file and its tensors. */
moekit_status mk_safetensors_add(struct mk_checkpoint *checkpoint, const char *path,
                                 moekit_error *error);

#endif
