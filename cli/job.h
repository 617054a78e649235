/* One layer of a model and an input for it, as `run` and `check` take them. */
#ifndef MK_CLI_JOB_H
#define MK_CLI_JOB_H

#include "checkpoint/npy.h"
#include "command.h"

struct job {
    moekit_model *model;
    moekit_layer *layer;
    moekit_layer_info info;
    moekit_workspace *workspace;
    struct mk_npy x, token_ids;
    int64_t tokens;
    int64_t input_size; /* a token's floats in the input */
};

/* Close the job whether these succeed or not. */
moekit_status job_open_layer(struct job *job, const struct process_group *processes,
                             const struct arguments *arguments, const moekit_options *options,
                             moekit_error *error);
moekit_status job_read_input(struct job *job, const struct arguments *arguments, int64_t columns,
                             moekit_error *error);
void job_close(struct job *job);

/* Reads an array whose last dimension must be `columns`; `meaning` says why. */
moekit_status read_rows(const char *path, enum mk_npy_kind kind, int64_t columns,
                        const char *meaning, struct mk_npy *array, moekit_error *error);

/* Gives `array` memory for its shape. */
moekit_status allocate_array(struct mk_npy *array, moekit_error *error);

#endif
