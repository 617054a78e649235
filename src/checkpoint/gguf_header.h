/* The header of one GGUF file. */
#ifndef MK_CHECKPOINT_GGUF_HEADER_H
#define MK_CHECKPOINT_GGUF_HEADER_H

#include "checkpoint/json.h"
#include "checkpoint/tensors.h"

/* Gives the keys as one object, and adds the tensors unless `tensors` is NULL. Release the object
 * with json_object_put(), after a failure too. Strings are cut to MK_MAX_NAME_BYTES. Lists of
 * strings, and lists too long to have one entry per layer, come out empty. */
moekit_status mk_gguf_read_header(const struct mk_file *file, json_object **keys,
                                  struct mk_tensors *tensors, moekit_error *error);

#endif
