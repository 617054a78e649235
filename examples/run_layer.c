/* Opens a checkpoint and pushes one token through its first MoE layer.
 *
 *     cc run_layer.c $(pkg-config --cflags --libs moekit) -o run_layer && ./run_layer MODEL */
#include <moekit/moekit.h>
#include <stdio.h>
#include <stdlib.h>

static moekit_status run(const moekit_layer *layer, moekit_workspace *workspace,
                         moekit_error *error) {
    static float x[MOEKIT_MAX_DIMENSION];
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    for (int64_t i = 0; i < info.hidden; i++) x[i] = (float)(i % 7 - 3) / 2;

    int32_t token_id = 0; /* only layers that route by token id look at it */
    moekit_status status = moekit_forward(layer, workspace, x, &token_id, 1, x, error);
    if (status == MOEKIT_OK) printf("y = %g %g %g ...\n", x[0], x[1], x[2]);
    return status;
}

int main(int argc, char **argv) {
    moekit_error error;
    moekit_model *model = NULL;
    moekit_layer *layer = NULL;
    moekit_workspace *workspace = NULL;

    moekit_status status = moekit_model_open(argc > 1 ? argv[1] : "model.gguf", &model, &error);
    int64_t index = 0;
    while (index < moekit_model_layer_count(model) && !moekit_model_is_moe_layer(model, index))
        index++;
    if (status == MOEKIT_OK) status = moekit_model_layer(model, index, NULL, &layer, &error);
    if (status == MOEKIT_OK) status = moekit_workspace_create(&workspace, &error);
    if (status == MOEKIT_OK) status = run(layer, workspace, &error);
    if (status != MOEKIT_OK) fprintf(stderr, "%s\n", error.message);

    moekit_workspace_free(workspace);
    moekit_layer_free(layer);
    moekit_model_close(model);
    return status == MOEKIT_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
