/* A layer whose options name a packed file. */
#ifndef MK_LAYER_PACKED_EXPERTS_H
#define MK_LAYER_PACKED_EXPERTS_H

#include "layer/description.h"
#include "store/packed_file.h"

/* Opens the file that the options name, if any, and makes them ask for what it holds. The caller
 * frees `*packed` whether this succeeds or not. */
moekit_status mk_open_packed_experts(moekit_options *options, int64_t index,
                                     struct mk_packed_layer **packed, moekit_error *error);

/* Binds each expert of a completed description to the file. It checks the first matrix against its
 * source now, so that another model's file is refused at once. The others wait for their first
 * use. */
moekit_status mk_bind_packed_experts(struct mk_description *description,
                                     struct mk_packed_layer *packed, moekit_error *error);

#endif
