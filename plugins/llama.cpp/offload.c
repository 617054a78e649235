#include "offload.h"

#include "gpus.h"
#include "log.h"
#include "operations.h"
#include "packing.h"
#include "settings.h"
#include "trials.h"
#include <math.h>
#include <omp.h>
#include <stdlib.h>

/* The sample that is timed. At this many tokens an expert, moekit is bound by arithmetic. */
enum { SAMPLE_EXPERTS = 8, SAMPLE_TOKENS = 32, SAMPLE_BYTES = 16 << 20, REPEATS = 3 };

/* The mean over the experts that a batch is expected to use, since only those are uploaded. */
static double tokens_per_expert(const struct ggml_tensor *matmul) {
    double experts = (double)matmul->src[0]->ne[2], top_k = (double)matmul->src[2]->ne[0];
    double tokens = (double)matmul->src[2]->ne[1];
    return tokens * top_k / (experts * (1 - pow(1 - fmin(top_k / experts, 1), tokens)));
}

bool is_left_to_host(const struct ggml_tensor *matmul) {
    if (!has_gpu() || tried_weight(matmul)) return false;
    const struct weights *weights = matmul->src[0]->extra;
    /* An estimate of memory must leave the GPU the room that it needs without the plug-in. */
    if (!weights) return gpu_would_borrow(matmul);
    const struct model *model = weights->model;
    if (model->holding != HOLD_BOTH) return model->holding == HOLD_STORED;
    if (!gpu_would_borrow(matmul)) return false;
    if (op_of(matmul) != OP_MUL_MAT_ID) return true;
    bool automatic = settings.offload == OFFLOAD_AUTO;
    return tokens_per_expert(matmul) >= (automatic ? model->break_even : settings.offload);
}

/* The seconds that a byte takes to reach the GPU, or 0 if the GPU has no room for the sample. */
static double time_bus(const struct weights *stack) {
    size_t bytes = ggml_nbytes(stack->tensor);
    if (bytes > SAMPLE_BYTES) bytes = SAMPLE_BYTES;
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(first_gpu());
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, bytes);
    if (!buffer) return 0;
    struct ggml_tensor target = {
        .type = GGML_TYPE_I8, .ne = {(int64_t)bytes, 1, 1, 1}, .nb = {1, bytes, bytes, bytes}};
    double best = 0;
    if (ggml_backend_tensor_alloc(buffer, &target, ggml_backend_buffer_get_base(buffer)) ==
        GGML_STATUS_SUCCESS)
        for (int i = 0; i < REPEATS; i++) {
            double start = omp_get_wtime();
            ggml_backend_tensor_set(&target, stored_bytes(stack), 0, bytes);
            double seconds = omp_get_wtime() - start;
            if (i == 0 || seconds < best) best = seconds;
        }
    ggml_backend_buffer_free(buffer);
    return best / (double)bytes;
}

/* The seconds that one token takes through one expert, or infinity on a failure. */
static double time_layer(const moekit_layer *layer, moekit_workspace *workspace, int64_t experts,
                         int64_t hidden) {
    enum { MOST = SAMPLE_EXPERTS * SAMPLE_TOKENS };
    int64_t tokens = experts * SAMPLE_TOKENS;
    int32_t ids[MOST];
    float weights[MOST], *x = malloc(2 * tokens * hidden * sizeof *x);
    if (!x) return INFINITY;
    for (int64_t i = 0; i < tokens; i++) ids[i] = (int32_t)(i % experts), weights[i] = 1;
    for (int64_t i = 0; i < tokens * hidden; i++) x[i] = (float)(i % 17 - 8) / 8;
    double best = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        double start = omp_get_wtime();
        if (moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, tokens, ids, weights, 1,
                           x + tokens * hidden, NULL) == MOEKIT_OK)
            best = fmin(best, omp_get_wtime() - start);
    }
    free(x);
    return best / (double)tokens;
}

/* On a layer of its own, so that the cache and the profile do not count these tokens. */
static double time_moekit(const struct block *block, moekit_workspace *workspace, int threads) {
    const int64_t *down = block->stacks[MOEKIT_DOWN]->tensor->ne;
    moekit_routing routing = moekit_default_routing();
    routing.experts = down[2] < SAMPLE_EXPERTS ? down[2] : SAMPLE_EXPERTS;
    routing.top_k = 1;
    moekit_matrix matrices[PROJECTIONS][SAMPLE_EXPERTS];
    for (int p = 0; p < PROJECTIONS; p++)
        for (int64_t e = 0; block->stacks[p] && e < routing.experts; e++)
            matrices[p][e] = expert_matrix(block, p, e);
    moekit_layer_spec spec = moekit_default_layer_spec();
    spec.routing = &routing;
    spec.gate = block->stacks[MOEKIT_GATE] ? matrices[MOEKIT_GATE] : NULL;
    spec.up = matrices[MOEKIT_UP];
    spec.down = matrices[MOEKIT_DOWN];
    spec.activation = spec.gate ? MOEKIT_SWIGLU : MOEKIT_RELU_SQUARED;
    moekit_options options = settings.options;
    options.threads = threads;
    moekit_layer *layer;
    if (moekit_layer_create(&spec, &options, &layer, NULL) != MOEKIT_OK) return INFINITY;
    double seconds = time_layer(layer, workspace, routing.experts, down[1]);
    moekit_layer_free(layer);
    return seconds;
}

static double expert_bytes(const struct block *block) {
    double bytes = 0;
    for (int p = 0; p < PROJECTIONS; p++)
        if (block->stacks[p])
            bytes += (double)(projection_rows(block->stacks[p]) * block->stacks[p]->tensor->nb[1]);
    return bytes;
}

/* The GPU's own arithmetic is taken to be free. So a batch stays only if moekit finishes it before
 * its experts could have been uploaded, and a failed measurement leaves the GPU's own rule. */
void measure_offload(const struct block *block, moekit_workspace *workspace, int threads) {
    struct model *model = block->stacks[MOEKIT_DOWN]->model;
    if (model->holding != HOLD_BOTH || settings.offload != OFFLOAD_AUTO ||
        atomic_exchange(&model->measured, true))
        return;
    double byte = time_bus(block->stacks[MOEKIT_DOWN]);
    double token = time_moekit(block, workspace, threads);
    if (byte == 0 || isinf(token)) return;
    model->break_even = byte * expert_bytes(block) / token;
    log_line("batches go to %s from %.1f tokens an expert: the bus moves %.3g GB/s, and moekit "
             "takes %.3g microseconds for a token in an expert",
             ggml_backend_dev_name(first_gpu()), (double)model->break_even, 1e-9 / byte,
             1e6 * token);
}
