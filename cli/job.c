#include "job.h"

#include "layer/routing_spec.h"
#include "model.h"
#include <stdlib.h>

moekit_status job_open_layer(struct job *job, const struct process_group *processes,
                             const struct arguments *arguments, const moekit_options *options,
                             moekit_error *error) {
    *job = (struct job){.info = moekit_default_layer_info()};
    MK_TRY(open_model(arguments->model, &job->model, error));
    MK_TRY(processes->model_layer(job->model, arguments->layer, options, &job->layer, error));
    moekit_layer_describe(job->layer, &job->info);
    return moekit_workspace_create(&job->workspace, error);
}

moekit_status read_rows(const char *path, enum mk_npy_kind kind, int64_t columns,
                        const char *meaning, struct mk_npy *array, moekit_error *error) {
    MK_TRY(mk_npy_read(path, kind, array, error));
    int64_t found = array->ndim ? array->shape[array->ndim - 1] : 0;
    if (found == columns) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "%s: its shape ends in a width of %" PRId64 ", but %s is %" PRId64, path, found,
                   meaning, columns);
}

moekit_status job_read_input(struct job *job, const struct arguments *arguments, int64_t columns,
                             moekit_error *error) {
    const char *meaning =
        columns == job->info.hidden ? "the layer's hidden size" : "streams times hidden size";
    MK_TRY(
        read_rows(arguments->flags[FLAG_INPUT], MK_NPY_FLOAT32, columns, meaning, &job->x, error));
    job->input_size = columns;
    job->tokens = job->x.count / columns;
    const char *path = arguments->flags[FLAG_TOKEN_IDS];
    if (!path && job->info.vocabulary)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "layer %" PRId64 " picks its experts by token id: give --token-ids",
                       arguments->layer);
    if (!path) return MOEKIT_OK;
    MK_TRY(mk_npy_read(path, MK_NPY_INT32, &job->token_ids, error));
    if (job->token_ids.count != job->tokens)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: %" PRId64 " token ids, but the input has %" PRId64 " tokens", path,
                       job->token_ids.count, job->tokens);
    moekit_status status = mk_check_token_ids(moekit_layer_routing(job->layer), job->token_ids.data,
                                              job->tokens, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    return status;
}

moekit_status allocate_array(struct mk_npy *array, moekit_error *error) {
    array->count = 1;
    for (int i = 0; i < array->ndim; i++) array->count *= array->shape[i];
    array->data = calloc(array->count + 1, sizeof(float));
    return array->data ? MOEKIT_OK : mk_fail_memory(error, "an array");
}

void job_close(struct job *job) {
    free(job->x.data);
    free(job->token_ids.data);
    moekit_workspace_free(job->workspace);
    moekit_layer_free(job->layer);
    moekit_model_close(job->model);
}
