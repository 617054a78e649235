/* The input is a .npy file. It is read as floats and as integers; what reads must survive being
 * written and read again, and floats go through a small layer. */
#include "checkpoint/npy.h"
#include "harness.h"

#include <stdlib.h>

enum { HIDDEN = 4, EXPERTS = 2 };

static void check_round_trip(const struct mk_npy *array) {
    size_t data_bytes = array->count * sizeof(float);
    char *file = malloc(MK_NPY_HEADER_BYTES + data_bytes);
    fuzz_require(file != NULL, "memory for a file");
    size_t header_bytes = mk_npy_header(array, file);
    memcpy(file + header_bytes, array->data, data_bytes);
    struct mk_npy copy;
    const char *path = fuzz_write("copy.npy", file, header_bytes + data_bytes);
    fuzz_require(mk_npy_read(path, array->kind, &copy, NULL) == MOEKIT_OK &&
                     copy.ndim == array->ndim &&
                     memcmp(copy.shape, array->shape, sizeof copy.shape) == 0 &&
                     memcmp(copy.data, array->data, data_bytes) == 0,
                 "a written array reads back");
    free(copy.data);
    free(file);
}

static void run_layer(float *x, int64_t tokens) {
    static const float weights[HIDDEN * HIDDEN] = {1, -2, 3,  4, -5, 6, 7, 8,
                                                   9, 1,  -2, 3, 4,  5, 6, 7};
    moekit_matrix router = moekit_dense_matrix(MOEKIT_F32, EXPERTS, HIDDEN, weights);
    moekit_matrix square = moekit_dense_matrix(MOEKIT_F32, HIDDEN, HIDDEN, weights);
    const moekit_matrix experts[EXPERTS] = {square, square};
    moekit_routing routing = moekit_default_routing();
    routing.experts = EXPERTS;
    routing.slots = 1;
    moekit_layer_spec spec = moekit_default_layer_spec();
    spec.routing = &routing;
    spec.router = &router;
    spec.gate = spec.up = spec.down = experts;
    moekit_options options = moekit_default_options();
    options.threads = 1;
    moekit_layer *layer = NULL;
    moekit_workspace *workspace = NULL;
    fuzz_require(moekit_layer_create(&spec, &options, &layer, NULL) == MOEKIT_OK &&
                     moekit_workspace_create(&workspace, NULL) == MOEKIT_OK &&
                     moekit_forward(layer, workspace, x, NULL, tokens, x, NULL) == MOEKIT_OK,
                 "a layer takes any floats");
    moekit_workspace_free(workspace);
    moekit_layer_free(layer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (enum mk_npy_kind kind = MK_NPY_FLOAT32; kind <= MK_NPY_INT32; kind++) {
        moekit_error error = {0};
        struct mk_npy array;
        const char *path = fuzz_write("array.npy", data, size);
        if (!fuzz_succeeded(mk_npy_read(path, kind, &array, &error), &error)) continue;
        check_round_trip(&array);
        if (kind == MK_NPY_FLOAT32) run_layer(array.data, array.count / HIDDEN);
        free(array.data);
    }
    return 0;
}
