/* Writes several .npy files so that all appear, whole, or none does. */
#ifndef MK_CLI_OUTPUTS_H
#define MK_CLI_OUTPUTS_H

#include "job.h"

enum { OUTPUT_Y, OUTPUT_IDS, OUTPUT_WEIGHTS, MAX_OUTPUTS };

struct output {
    const char *path; /* NULL if it is not wanted */
    struct mk_npy array;
};

void name_outputs(struct output outputs[MAX_OUTPUTS], const struct arguments *arguments);

/* Gives the ids and the weights memory, for the caller to free. */
moekit_status allocate_routing(struct output outputs[MAX_OUTPUTS], int64_t tokens, int64_t top_k,
                               moekit_error *error);

/* Finds most of what would make writing fail, before the work is done. */
moekit_status check_outputs(const struct output outputs[MAX_OUTPUTS], moekit_error *error);

/* The cache, if it is not NULL, saves its files once the outputs are sure to appear. */
moekit_status write_outputs(const struct output outputs[MAX_OUTPUTS], moekit_cache *cache,
                            moekit_error *error);

#endif
