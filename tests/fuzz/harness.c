#include "harness.h"

#include <ftw.h>
#include <limits.h>
#include <moekit/mlp.h>
#include <moekit/residual.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 3 };

static char folder[PATH_MAX / 2];

_Noreturn void fuzz_fail(const char *promise) {
    fprintf(stderr, "broken: %s\n", promise);
    abort();
}

bool fuzz_succeeded(moekit_status status, const moekit_error *error) {
    if (status == MOEKIT_OK) return true;
    fuzz_require(error->status == status && error->message[0], "a failure has a message");
    return false;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void) { nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS); }

const char *fuzz_write(const char *name, const void *data, size_t size) {
    static char path[PATH_MAX];
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/moekit-fuzz-XXXXXX", parent ? parent : P_tmpdir);
        fuzz_require(mkdtemp(folder) && atexit(remove_folder) == 0, "a scratch folder");
    }
    snprintf(path, sizeof path, "%s/%s", folder, name);
    remove(path); /* truncating a file in place makes ext4 flush it */
    FILE *file = fopen(path, "wb");
    fuzz_require(file && fwrite(data, 1, size, file) == size && fclose(file) == 0,
                 "a scratch file");
    return path;
}

static void run_layer(const moekit_layer *layer, const moekit_residual *residual) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    moekit_residual_info streams = {.size = sizeof streams, .streams = 1};
    moekit_residual_describe(residual, &streams);
    int64_t count = TOKENS * streams.streams * info.hidden;
    moekit_error error = {0};
    moekit_workspace *workspace;
    float *x = malloc(count * sizeof *x);
    fuzz_require(x && moekit_workspace_create(&workspace, NULL) == MOEKIT_OK, "memory for a run");
    for (int64_t i = 0; i < count; i++) x[i] = (float)(i * 7 % 11 - 5) / 4;
    const int32_t token_ids[TOKENS] = {0, 1, 2};
    fuzz_succeeded(moekit_forward(layer, workspace, x, token_ids, TOKENS, x, &error), &error);
    if (residual)
        fuzz_succeeded(
            moekit_residual_forward(residual, layer, workspace, x, token_ids, TOKENS, &error),
            &error);
    fuzz_succeeded(moekit_layer_load(layer, &error), &error);
    moekit_workspace_free(workspace);
    free(x);
}

static void try_mlp(const char *path, const moekit_options *options) {
    moekit_error error = {0};
    moekit_mlp *mlp;
    if (!fuzz_succeeded(moekit_mlp_open(path, options, &mlp, &error), &error)) return;
    moekit_mlp_spec spec = moekit_default_mlp_spec();
    moekit_mlp_describe(mlp, &spec);
    moekit_workspace *workspace = NULL;
    float *x = calloc(TOKENS * (spec.input + spec.output), sizeof *x);
    fuzz_require(x && moekit_workspace_create(&workspace, NULL) == MOEKIT_OK, "memory for a run");
    float *y = x + TOKENS * spec.input;
    fuzz_succeeded(moekit_mlp_forward(mlp, workspace, x, TOKENS, y, NULL, &error), &error);
    moekit_workspace_free(workspace);
    free(x);
    moekit_mlp_free(mlp);
}

void fuzz_checkpoint(const char *path, moekit_precision precision) {
    moekit_error error = {0};
    moekit_model *model;
    moekit_options options = moekit_default_options();
    options.precision = precision;
    options.threads = 1;
    if (!fuzz_succeeded(moekit_model_open(path, &model, &error), &error)) {
        try_mlp(path, &options);
        return;
    }
    int64_t index = moekit_model_layer_count(model) - 1;
    while (index >= 0 && !moekit_model_is_moe_layer(model, index)) index--;
    fuzz_require(index >= 0, "an open model has an MoE layer");
    moekit_layer_info info = moekit_default_layer_info();
    fuzz_succeeded(moekit_model_describe_layer(model, index, &info, &error), &error);
    moekit_layer *layer;
    bool made = fuzz_succeeded(moekit_model_layer(model, index, &options, &layer, &error), &error);
    moekit_residual *residual;
    fuzz_succeeded(moekit_model_residual(model, index, &options, &residual, &error), &error);
    moekit_model_close(model);
    if (made) run_layer(layer, residual);
    moekit_residual_free(residual);
    moekit_layer_free(layer);
}
