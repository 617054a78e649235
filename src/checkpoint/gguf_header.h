/* The header of one GGUF file. */
#ifndef MK_CHECKPOINT_GGUF_HEADER_H
#define MK_CHECKPOINT_GGUF_HEADER_H

#include "checkpoint/json.h"
#include "checkpoint/tensors.h"

/* Gives the keys as one object, for the caller to put after a failure too, and adds the tensors
 * unless `tensors` is NULL. Strings are cut to MK_MAX_NAME_BYTES. Lists of strings, and lists too
 * long to be per layer, come out empty. */
moekit_status mk_gguf_read_header(const struct mk_file *file, json_object **keys,
                                  struct mk_tensors *tensors, moekit_error *error);

#endif
