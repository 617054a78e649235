/* For an engine that has its weights in memory and its own router: moekit computes the experts.
 *
 *     cc own_weights.c $(pkg-config --cflags --libs moekit) -o own_weights && ./own_weights */
#include <moekit/moekit.h>
#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 2, INTERMEDIATE = 1, EXPERTS = 2, TOKENS = 2, TOP_K = 2 };

int main(void) {
    /* Any format works here, such as MOEKIT_Q4_K over a mapped GGUF tensor. */
    static const float gate_weights[EXPERTS][INTERMEDIATE][HIDDEN] = {{{1, 0}}, {{0, 1}}};
    static const float up_weights[EXPERTS][INTERMEDIATE][HIDDEN] = {{{1, 1}}, {{1, -1}}};
    static const float down_weights[EXPERTS][HIDDEN][INTERMEDIATE] = {{{1}, {0}}, {{0}, {1}}};
    moekit_matrix gate[EXPERTS], up[EXPERTS], down[EXPERTS];
    for (int e = 0; e < EXPERTS; e++) {
        gate[e] = moekit_dense_matrix(MOEKIT_F32, INTERMEDIATE, HIDDEN, gate_weights[e]);
        up[e] = moekit_dense_matrix(MOEKIT_F32, INTERMEDIATE, HIDDEN, up_weights[e]);
        down[e] = moekit_dense_matrix(MOEKIT_F32, HIDDEN, INTERMEDIATE, down_weights[e]);
    }
    moekit_routing routing = moekit_default_routing();
    routing.experts = EXPERTS;
    routing.top_k = TOP_K;
    moekit_layer_spec spec = moekit_default_layer_spec();
    spec.routing = &routing;
    spec.gate = gate;
    spec.up = up;
    spec.down = down;

    const float x[TOKENS * HIDDEN] = {1, 2, 3, 1};
    const int32_t ids[TOKENS * TOP_K] = {0, 1, 1, -1}; /* -1 is an empty slot */
    const float weights[TOKENS * TOP_K] = {0.75F, 0.25F, 1, 0};
    float y[TOKENS * HIDDEN];

    moekit_error error;
    moekit_layer *layer = NULL;
    moekit_workspace *workspace = NULL;
    moekit_status status = moekit_layer_create(&spec, NULL, &layer, &error);
    if (status == MOEKIT_OK) status = moekit_workspace_create(&workspace, &error);
    if (status == MOEKIT_OK)
        status = moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x, TOKENS, ids, weights,
                                TOP_K, y, &error);
    if (status == MOEKIT_OK) printf("%.3f %.3f\n%.3f %.3f\n", y[0], y[1], y[2], y[3]);
    else fprintf(stderr, "%s\n", error.message);

    moekit_workspace_free(workspace);
    moekit_layer_free(layer);
    return status == MOEKIT_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
