#ifndef MK_PACKER_VERIFY_H
#define MK_PACKER_VERIFY_H

#include <moekit/packed.h>

/* Reads one layer of a packed file, a matrix at a time, and refuses all that a layer would.
 * `compared` is set if a matrix had to be compared with its source, and otherwise left alone. */
moekit_status mk_verify_packed_layer(const moekit_model *model, const char *path, int64_t index,
                                     bool *compared, moekit_error *error);

#endif
