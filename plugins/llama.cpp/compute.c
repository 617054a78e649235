#include "compute.h"

#include "log.h"
#include "offload.h"
#include "packing.h"
#include "resident.h"
#include <stdlib.h>

void worker_clear(struct worker *worker) {
    moekit_workspace_free(worker->workspace);
    for (int i = 0; i < ARRAYS; i++) free(worker->arrays[i].data);
}

/* Its old contents are lost. NULL when out of memory. */
static void *scratch_array(struct worker *worker, enum array array, size_t bytes) {
    if (bytes > worker->arrays[array].bytes) {
        free(worker->arrays[array].data);
        worker->arrays[array].data = malloc(bytes);
        worker->arrays[array].bytes = worker->arrays[array].data ? bytes : 0;
    }
    return worker->arrays[array].data;
}

static void *row_at(const struct ggml_tensor *tensor, int64_t row) {
    int64_t plane = row / tensor->ne[1];
    return (uint8_t *)tensor->data + row % tensor->ne[1] * tensor->nb[1] +
           plane % tensor->ne[2] * tensor->nb[2] + plane / tensor->ne[2] * tensor->nb[3];
}

static void *dense_copy(struct worker *worker, enum array array, const struct ggml_tensor *tensor) {
    size_t element = ggml_element_size(tensor), row_bytes = tensor->ne[0] * element;
    uint8_t *copy = scratch_array(worker, array, ggml_nrows(tensor) * row_bytes);
    for (int64_t row = 0, rows = ggml_nrows(tensor); copy && row < rows; row++) {
        const uint8_t *source = row_at(tensor, row);
        if (tensor->nb[0] == element) memcpy(copy + row * row_bytes, source, row_bytes);
        else
            for (int64_t i = 0; i < tensor->ne[0]; i++)
                memcpy(copy + row * row_bytes + i * element, source + i * tensor->nb[0], element);
    }
    return copy;
}

/* ggml reuses a dead tensor's memory, and a fused call skips the nodes at which its input dies. */
static const float *dense_input(struct worker *worker, const struct ggml_tensor *x,
                                const struct ggml_tensor *y) {
    uintptr_t from = (uintptr_t)x->data, to = (uintptr_t)y->data;
    bool overlaps = from < to + ggml_nbytes(y) && to < from + ggml_nbytes(x);
    return ggml_is_contiguous(x) && !overlaps ? x->data : dense_copy(worker, INPUTS, x);
}

static float *routing_weights(struct worker *worker, const struct pattern *pattern) {
    if (pattern->weights) return dense_copy(worker, WEIGHTS, pattern->weights);
    int64_t count = ggml_nelements(pattern->ids);
    float *ones = scratch_array(worker, WEIGHTS, count * sizeof *ones);
    for (int64_t i = 0; ones && i < count; i++) ones[i] = 1;
    return ones;
}

/* Each slot has an input of its own, as when the routing weight is on the input. So each runs as a
 * token with one expert. */
static moekit_status compute_slots(struct worker *worker, const struct pattern *pattern,
                                   const float *x, const int32_t *ids, const float *weights,
                                   moekit_error *error) {
    int64_t top_k = pattern->ids->ne[0], tokens = pattern->ids->ne[1], hidden = pattern->sum->ne[0];
    float *outputs = scratch_array(worker, OUTPUTS, tokens * top_k * hidden * sizeof *outputs);
    if (!outputs) return out_of_memory(error);
    TRY(moekit_experts(pattern->block->layer, worker->workspace, MOEKIT_ROUTED_EXPERTS, x,
                       tokens * top_k, ids, weights, 1, outputs, error));
#pragma omp parallel for num_threads(worker->threads)
    for (int64_t token = 0; token < tokens; token++) {
        const float *slots = outputs + token * top_k * hidden;
        float *sum = row_at(pattern->sum, token);
        memcpy(sum, slots, hidden * sizeof *sum);
        for (int64_t slot = 1; slot < top_k; slot++)
            for (int64_t i = 0; i < hidden; i++) sum[i] += slots[slot * hidden + i];
    }
    return MOEKIT_OK;
}

/* Each slot that the GPU's cache has missed runs as a token with one expert. The layer has the down
 * bias built in, but the host adds that later. */
static moekit_status compute_misses(struct worker *worker, const struct pattern *pattern,
                                    const int32_t *ids, const float *ones, moekit_error *error) {
    int64_t slots = ggml_nelements(pattern->ids), top_k = pattern->ids->ne[0];
    int64_t hidden = pattern->sum->ne[0];
    float *rows = scratch_array(worker, INPUTS, slots * hidden * sizeof *rows);
    if (!rows) return out_of_memory(error);
    for (int64_t slot = 0; slot < slots; slot++)
        memcpy(rows + slot * hidden, row_at(pattern->x, slot / top_k), hidden * sizeof *rows);
    float *outputs = pattern->sum->data;
    TRY(moekit_experts(pattern->block->layer, worker->workspace, MOEKIT_ROUTED_EXPERTS, rows, slots,
                       ids, ones, 1, outputs, error));
    const struct ggml_tensor *biases = pattern->form.biases[MOEKIT_DOWN];
    for (int64_t slot = 0; biases && slot < slots; slot++)
        for (int64_t i = 0; ids[slot] >= 0 && i < hidden; i++)
            outputs[slot * hidden + i] -= ((const float *)biases->data)[ids[slot] * hidden + i];
    return MOEKIT_OK;
}

moekit_status compute_fused(struct worker *worker, const struct pattern *pattern,
                            moekit_error *error) {
    count_event(CALL_FUSED);
    TRY(pack(pattern->block->stacks[MOEKIT_DOWN], worker->threads, error));
    measure_offload(pattern->block, worker->workspace, worker->threads);
    int32_t *ids = dense_copy(worker, IDS, pattern->ids);
    float *weights = routing_weights(worker, pattern);
    if (!ids || !weights) return out_of_memory(error);
    if (pattern->misses) return compute_misses(worker, pattern, ids, weights, error);
    if (pattern->weights)
        TRY(apply_skipping(pattern->block, ids, weights, pattern->ids->ne[1], pattern->ids->ne[0],
                           error));
    const float *x = dense_input(worker, pattern->x, pattern->sum);
    if (!x) return out_of_memory(error);
    if (pattern->x->ne[1] > 1) return compute_slots(worker, pattern, x, ids, weights, error);
    return moekit_experts(pattern->block->layer, worker->workspace, MOEKIT_ROUTED_EXPERTS, x,
                          pattern->ids->ne[1], ids, weights, pattern->ids->ne[0],
                          pattern->sum->data, error);
}

/* A MUL_MAT_ID's rows, sorted by expert. Request r is row r of the node. */
struct sorted {
    const struct ggml_tensor *node;
    int64_t experts;
    int64_t *offsets, *requests;
    float *inputs, *outputs;
};

static moekit_status sort_rows(struct worker *worker, const struct ggml_tensor *node,
                               struct sorted *sorted, moekit_error *error) {
    const struct ggml_tensor *x = node->src[1];
    int64_t experts = node->src[0]->ne[2], top_k = node->ne[1], count = ggml_nrows(node);
    *sorted = (struct sorted){
        .node = node,
        .experts = experts,
        .offsets = scratch_array(worker, OFFSETS, (experts + 1) * sizeof(int64_t)),
        .requests = scratch_array(worker, REQUESTS, count * sizeof(int64_t)),
        .inputs = scratch_array(worker, INPUTS, count * x->ne[0] * sizeof(float)),
        .outputs = scratch_array(worker, OUTPUTS, count * node->ne[0] * sizeof(float)),
    };
    const int32_t *ids = dense_copy(worker, IDS, node->src[2]);
    if (!sorted->offsets || !sorted->requests || !sorted->inputs || !sorted->outputs || !ids)
        return out_of_memory(error);
    TRY(moekit_sort(ids, node->ne[2], top_k, experts, sorted->offsets, sorted->requests, NULL,
                    error));
#pragma omp parallel for num_threads(worker->threads)
    for (int64_t i = 0; i < sorted->offsets[experts]; i++) {
        int64_t token = sorted->requests[i] / top_k, slot = sorted->requests[i] % top_k;
        memcpy(sorted->inputs + i * x->ne[0], row_at(x, token * x->ne[1] + slot % x->ne[1]),
               x->ne[0] * sizeof(float));
    }
    if (sorted->offsets[experts] < count) memset(node->data, 0, ggml_nbytes(node)); /* ids of -1 */
    return MOEKIT_OK;
}

/* The layer has the scale and bias built in, but here they are nodes still to come. */
static moekit_status multiply_by_layer(struct worker *worker, const struct sorted *sorted,
                                       const struct block *block, moekit_projection projection,
                                       moekit_error *error) {
    TRY(moekit_grouped_matmul_raw(block->layer, worker->workspace, projection, sorted->inputs,
                                  sorted->offsets, sorted->outputs, error));
    const struct weights *stack = block->stacks[projection];
    int64_t rows = projection_rows(stack), first = projection_first_row(stack, projection);
#pragma omp parallel for num_threads(worker->threads)
    for (int64_t i = 0; i < sorted->offsets[sorted->experts]; i++)
        memcpy((float *)row_at(sorted->node, sorted->requests[i]) + first,
               sorted->outputs + i * rows, rows * sizeof(float));
    return MOEKIT_OK;
}

static moekit_status multiply_by_linears(struct worker *worker, const struct sorted *sorted,
                                         const struct weights *stack, moekit_error *error) {
    int64_t columns = stack->tensor->ne[0], rows = stack->tensor->ne[1];
    for (int64_t e = 0; e < sorted->experts; e++) {
        int64_t first = sorted->offsets[e], count = sorted->offsets[e + 1] - first;
        TRY(moekit_linear_apply(stack->linears[e], worker->workspace,
                                sorted->inputs + first * columns, count, columns, sorted->outputs,
                                error));
        for (int64_t i = 0; i < count; i++)
            memcpy(row_at(sorted->node, sorted->requests[first + i]), sorted->outputs + i * rows,
                   rows * sizeof(float));
    }
    return MOEKIT_OK;
}

/* Before ggml 1.0, llama.cpp warms up by sending its tokens to every expert, and discards the
 * result. For a model that streams, that would read the whole file. */
static bool is_needless_warm_up(const struct ggml_tensor *node) {
    const struct weights *stack = node->src[0]->extra;
    int64_t experts = stack->tensor->ne[2], top_k = stack->block->top_k;
    return stack->model->streams && node->src[2]->ne[0] == experts && top_k && top_k < experts;
}

moekit_status compute_expert_matmul(struct worker *worker, const struct ggml_tensor *node,
                                    moekit_error *error) {
    count_event(CALL_UNFUSED);
    struct weights *stack = node->src[0]->extra;
    struct sorted sorted;
    TRY(pack(stack, worker->threads, error));
    if (is_needless_warm_up(node)) {
        memset(node->data, 0, ggml_nbytes(node));
        return MOEKIT_OK;
    }
    TRY(sort_rows(worker, node, &sorted, error));
    if (stack->linears) return multiply_by_linears(worker, &sorted, stack, error);
    for (int p = 0; p < PROJECTIONS; p++)
        if (stack->block->stacks[p] == stack)
            TRY(multiply_by_layer(worker, &sorted, stack->block, p, error));
    return MOEKIT_OK;
}

moekit_status compute_dense_matmul(struct worker *worker, const struct ggml_tensor *node,
                                   moekit_error *error) {
    count_event(CALL_DENSE);
    struct weights *weights = node->src[0]->extra;
    TRY(pack(weights, worker->threads, error));
    const float *x = dense_input(worker, node->src[1], node);
    if (!x) return out_of_memory(error);
    return moekit_linear_apply(weights->linears[0], worker->workspace, x, ggml_nrows(node),
                               node->src[1]->ne[0], node->data, error);
}
