/* The packed file that MOEKIT_PACKED names, or that lies beside the model. */
#ifndef PACKED_FILE_H
#define PACKED_FILE_H

#include "weights.h"

/* Refuses a named file that cannot serve, before a long load, and takes over its quantisation. */
bool read_packed_setting(void);

/* Sets `options->packed` for a block's layer, or leaves it NULL if the model has no packed file. */
moekit_status choose_packed_file(const struct block *block, moekit_options *options,
                                 moekit_error *error);

#endif
