#include "packing.h"

#include "log.h"
#include "settings.h"
#include "streaming.h"
#include <stdlib.h>

static bool same_activation(const struct activation *a, const struct activation *b) {
    return a->kind == b->kind && a->limit == b->limit && a->alpha == b->alpha &&
           a->gate_cap == b->gate_cap && a->up_cap == b->up_cap &&
           a->limit_after_activation == b->limit_after_activation;
}

static bool same_form(const struct form *a, const struct form *b) {
    bool same = same_activation(&a->activation, &b->activation) &&
                a->output_gain == b->output_gain && a->output_epsilon == b->output_epsilon;
    for (int p = 0; p < PROJECTIONS; p++)
        same = same && a->scales[p] == b->scales[p] && a->biases[p] == b->biases[p];
    return same;
}

static bool makes_layer(const struct block *block) {
    if (!block || !block->stacks[MOEKIT_UP] || !block->stacks[MOEKIT_DOWN]) return false;
    const int64_t *down = block->stacks[MOEKIT_DOWN]->tensor->ne;
    for (int p = MOEKIT_GATE; p <= MOEKIT_UP; p++) {
        const struct weights *stack = block->stacks[p];
        if (stack && (stack->tensor->ne[0] != down[1] || projection_rows(stack) != down[0] ||
                      stack->tensor->ne[2] != down[2]))
            return false;
    }
    return true;
}

bool offer_form(struct block *block, const struct form *form) {
    if (!makes_layer(block)) return false;
    pthread_mutex_t *lock = &block->stacks[MOEKIT_DOWN]->model->lock;
    pthread_mutex_lock(lock);
    if (!block->has_form) block->form = *form;
    block->has_form = true;
    bool same = same_form(&block->form, form);
    pthread_mutex_unlock(lock);
    return same;
}

/* llama.cpp's warm-up sends its tokens to every expert, so the fewest is the model's own. */
void note_top_k(const struct ggml_tensor *node) {
    const struct weights *stack = node->src[0]->extra;
    int64_t top_k = node->src[2]->ne[0];
    if (!stack || top_k < 1 || top_k > stack->tensor->ne[2] || top_k > MOEKIT_MAX_TOP_K) return;
    pthread_mutex_lock(&stack->model->lock);
    if (!stack->block->top_k || top_k < stack->block->top_k) stack->block->top_k = top_k;
    pthread_mutex_unlock(&stack->model->lock);
}

static moekit_matrix stored_matrix(const struct weights *weights, int64_t index, int64_t first_row,
                                   int64_t rows) {
    const struct ggml_tensor *tensor = weights->tensor;
    moekit_matrix matrix = moekit_dense_matrix(weights->format, rows, tensor->ne[0],
                                               stored_bytes(weights) + index * tensor->nb[2] +
                                                   first_row * tensor->nb[1]);
    if (weights->format != MOEKIT_FP8_E4M3) return matrix;
    static const float one = 1; /* ggml's FP8 has no scales, and moekit's needs some */
    matrix.scales = (moekit_strided_view){.data = &one, .format = MOEKIT_F32};
    matrix.group_rows = rows;
    return matrix;
}

moekit_matrix expert_matrix(const struct block *block, moekit_projection projection,
                            int64_t expert) {
    const struct weights *stack = block->stacks[projection];
    const int64_t *shape = stack->tensor->ne;
    int64_t first_row = projection_first_row(stack, projection);
    moekit_matrix matrix = stored_matrix(stack, expert, first_row, projection_rows(stack));
    const struct ggml_tensor *scales = block->form.scales[projection];
    if (scales) matrix.factor.data = (const float *)scales->data + expert;
    const struct ggml_tensor *biases = block->form.biases[projection];
    if (biases) matrix.bias.data = (const float *)biases->data + expert * shape[1] + first_row;
    return matrix;
}

static void set_activation(moekit_layer_spec *spec, const struct activation *activation) {
    spec->activation = activation->kind;
    spec->limit = activation->limit;
    spec->alpha = activation->alpha;
    spec->gate_cap = activation->gate_cap;
    spec->up_cap = activation->up_cap;
    spec->limit_after_activation = activation->limit_after_activation;
}

/* The host routes, so the layer has no router. It needs top_k all the same: the cache finds the
 * number of tokens in an unfused call by dividing its rows by that. */
static moekit_status make_layer(struct block *block, const moekit_options *options,
                                moekit_error *error) {
    bool gated = block->stacks[MOEKIT_GATE] != NULL;
    /* No graph has shown a form that fuses, so only the matmuls will be used. */
    if (!block->has_form) block->form.activation.kind = gated ? MOEKIT_SWIGLU : MOEKIT_RELU_SQUARED;
    block->has_form = true;

    int64_t experts = block->stacks[MOEKIT_DOWN]->tensor->ne[2];
    moekit_matrix *matrices = malloc(PROJECTIONS * experts * sizeof *matrices);
    if (!matrices) return out_of_memory(error);
    for (int p = 0; p < PROJECTIONS; p++)
        for (int64_t e = 0; block->stacks[p] && e < experts; e++)
            matrices[p * experts + e] = expert_matrix(block, p, e);

    moekit_routing routing = moekit_default_routing();
    routing.experts = experts;
    routing.top_k = block->top_k ? block->top_k : 1;
    moekit_layer_spec spec = moekit_default_layer_spec();
    spec.routing = &routing;
    spec.gate = gated ? matrices + MOEKIT_GATE * experts : NULL;
    spec.up = matrices + MOEKIT_UP * experts;
    spec.down = matrices + MOEKIT_DOWN * experts;
    set_activation(&spec, &block->form.activation);
    moekit_matrix gain;
    moekit_norm output_norm = moekit_default_norm();
    if (block->form.output_gain) {
        int64_t width = block->stacks[MOEKIT_DOWN]->tensor->ne[1];
        gain = moekit_dense_matrix(MOEKIT_F32, 1, width, block->form.output_gain->data);
        output_norm.gain = &gain;
        output_norm.epsilon = block->form.output_epsilon;
        output_norm.gain_first = true;
        spec.output_norm = &output_norm;
    }
    moekit_status status = make_streamed_or_whole(block, spec, *options, error);
    free(matrices);
    TRY(status);

    for (int p = 0; p < PROJECTIONS; p++)
        if (block->stacks[p]) origin_release(&block->stacks[p]->origin);
    return MOEKIT_OK;
}

static moekit_status make_linears(struct weights *weights, const moekit_options *options,
                                  moekit_error *error) {
    const int64_t *shape = weights->tensor->ne;
    weights->linears = calloc(shape[2], sizeof(moekit_linear *));
    if (!weights->linears) return out_of_memory(error);
    weights->linear_count = shape[2];
    moekit_status status = MOEKIT_OK;
#pragma omp parallel for num_threads(options->threads) if (shape[2] > 1)
    for (int64_t i = 0; i < shape[2]; i++) {
        moekit_matrix matrix = stored_matrix(weights, i, 0, shape[1]);
        moekit_error own;
        if (moekit_linear_create(&matrix, options, &weights->linears[i], &own) == MOEKIT_OK)
            continue;
#pragma omp critical
        {
            *error = own;
            status = own.status;
        }
    }
    origin_release(&weights->origin);
    return status;
}

moekit_status pack(struct weights *weights, int threads, moekit_error *error) {
    moekit_options options = settings.options;
    options.threads = threads;
    if (weights->role == ROLE_DENSE) options.quantize = MOEKIT_QUANTIZE_NONE;
    moekit_status status = MOEKIT_OK;
    pthread_mutex_lock(&weights->model->lock);
    if (makes_layer(weights->block)) {
        if (!weights->block->layer) status = make_layer(weights->block, &options, error);
    } else if (!weights->linears) {
        status = make_linears(weights, &options, error);
    }
    if (status != MOEKIT_OK) weights_unpack(weights);
    pthread_mutex_unlock(&weights->model->lock);
    return status;
}
