/* Writes several .npy files so that all appear, whole, or none does. */
#ifndef MK_CLI_OUTPUTS_H
#define MK_CLI_OUTPUTS_H

#include "checkpoint/npy.h"

enum { MAX_OUTPUTS = 3 };

struct output {
    const char *path; /* NULL if it is not wanted */
    struct mk_npy array;
};

/* Finds most of what would make writing fail, before the work is done. */
moekit_status check_outputs(const struct output outputs[MAX_OUTPUTS], moekit_error *error);

/* The cache, if it is not NULL, saves its files once the outputs are sure to appear. */
moekit_status write_outputs(const struct output outputs[MAX_OUTPUTS], moekit_cache *cache,
                            moekit_error *error);

#endif
