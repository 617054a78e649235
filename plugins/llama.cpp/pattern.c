#include "pattern.h"

#include "activations.h"

/* A matmul with what follows it: scale * (stack . input) + bias. */
struct matmul {
    const struct weights *stack;
    node_t input, scales, biases;
};

static bool uses_ids(struct pattern *pattern, node_t ids) {
    if (!pattern->ids) pattern->ids = ids;
    return pattern->ids == ids;
}

/* In the GPU cache's misses, biases and scales are looked up by the ids that have no -1. */
static bool looks_up_by(struct pattern *pattern, node_t ids) {
    return pattern->misses || uses_ids(pattern, ids);
}

/* Some models divide a matmul's input by a number and multiply its result by the same, to keep
 * within half precision. Both cancel. */
static bool match_rescaling(struct pattern *pattern, node_t divisor, struct matmul *matmul) {
    if (op_of(matmul->input) != OP_DIV || matmul->input->src[1] != divisor) return false;
    matmul->input = take(&pattern->taken, matmul->input);
    while (divisor && divisor != matmul->input && pattern->taken.count <= MAX_LISTED_NODES)
        divisor = take(&pattern->taken, divisor);
    return divisor == matmul->input;
}

static bool match_matmul(struct pattern *pattern, node_t node, struct matmul *matmul) {
    *matmul = (struct matmul){0};
    node_t divisor = NULL;
    if (op_of(node) == OP_ADD_ID) {
        matmul->biases = node->src[1];
        if (!is_constant(matmul->biases) || !looks_up_by(pattern, node->src[2])) return false;
        node = take(&pattern->taken, node);
    }
    if (op_of(node) == OP_MUL && is_unary(node->src[1], UNARY_EXP)) {
        divisor = node->src[1];
        if (divisor->ne[0] != 1) return false;
        node = take(&pattern->taken, node);
    }
    if (op_of(node) == OP_MUL) {
        node_t lookup = node->src[1];
        if (op_of(lookup) != OP_GET_ROWS || !is_scale_lookup(lookup) ||
            !looks_up_by(pattern, lookup->src[1]))
            return false;
        matmul->scales = take(&pattern->taken, take(&pattern->taken, lookup))->src[0];
        node = take(&pattern->taken, node);
    }
    if (!is_expert_matmul(node) || !uses_ids(pattern, node->src[2])) return false;
    node_t stack = take(&pattern->taken, node);
    matmul->stack = stack->extra; /* NULL while the host only estimates memory */
    matmul->input = node->src[1];
    return matmul->stack && (!matmul->scales || ggml_nelements(matmul->scales) == stack->ne[2]) &&
           (!matmul->biases || matmul->biases->ne[1] == stack->ne[2]) &&
           (!divisor || match_rescaling(pattern, divisor, matmul));
}

static bool adopt(struct pattern *pattern, const struct matmul *matmul,
                  moekit_projection projection) {
    pattern->form.scales[projection] = matmul->scales;
    pattern->form.biases[projection] = matmul->biases;
    return pattern->block->stacks[projection] == matmul->stack;
}

static bool is_half(node_t view, node_t whole, int half) {
    return op_of(view) == OP_VIEW && view->src[0] == whole && 2 * view->ne[0] == whole->ne[0] &&
           view->ne[1] == whole->ne[1] && view->ne[2] == whole->ne[2] &&
           view->nb[1] == whole->nb[1] && view->nb[2] == whole->nb[2] &&
           view->view_offs == half * whole->nb[1] / 2;
}

/* `gate` may be NULL. */
static bool match_gate_and_up(struct pattern *pattern, node_t gate, node_t up) {
    struct matmul gates, ups;
    bool merged = gate && is_half(gate, gate->src[0], 0) && is_half(up, gate->src[0], 1);
    if (!match_matmul(pattern, merged ? up->src[0] : up, &ups) ||
        ups.stack->role != (merged ? ROLE_GATE_UP : ROLE_UP) || !adopt(pattern, &ups, MOEKIT_UP))
        return false;
    pattern->x = ups.input;
    if (merged) return adopt(pattern, &ups, MOEKIT_GATE);
    if (!gate) return !pattern->block->stacks[MOEKIT_GATE];
    return match_matmul(pattern, gate, &gates) && gates.input == ups.input &&
           adopt(pattern, &gates, MOEKIT_GATE);
}

/* rms_norm(gain * output), as Muse Spark has it. Steps past it, if it is there. */
static bool match_output_norm(struct pattern *pattern, node_t *node) {
    if (op_of(*node) != OP_RMS_NORM) return true;
    pattern->form.output_epsilon = parameter(*node, 0);
    node_t product = take(&pattern->taken, *node);
    if (op_of(product) != OP_MUL) return false;
    node_t gain = pattern->form.output_gain = product->src[1];
    *node = take(&pattern->taken, product);
    return is_constant(gain) && gain->ne[0] == product->ne[0] && ggml_nrows(gain) == 1;
}

static bool match_experts(struct pattern *pattern, node_t node) {
    struct matmul down;
    if (!match_output_norm(pattern, &node) || !match_matmul(pattern, node, &down)) return false;
    pattern->block = down.stack->block;
    struct activation_match found = {.taken = &pattern->taken};
    if (!adopt(pattern, &down, MOEKIT_DOWN) || !match_activation(down.input, &found)) return false;
    pattern->form.activation = found.activation;
    return match_gate_and_up(pattern, found.gate, found.up) &&
           (pattern->x->ne[1] == 1 || pattern->x->ne[1] == pattern->ids->ne[0]) &&
           pattern->taken.count <= MAX_LISTED_NODES;
}

bool pattern_match(node_t sum, struct pattern *pattern) {
    int64_t terms;
    node_t by_slot = summed_tensor(sum, &terms);
    if (!by_slot) return false;
    *pattern = (struct pattern){.sum = sum, .terms = terms};
    if (match_experts(pattern, by_slot)) return true;
    if (op_of(by_slot) != OP_MUL) return false;
    node_t weights = by_slot->src[1];
    *pattern = (struct pattern){.sum = sum, .terms = terms, .weights = weights};
    return weights->type == GGML_TYPE_F32 && weights->ne[0] == 1 &&
           weights->ne[1] == by_slot->ne[1] && weights->ne[2] == by_slot->ne[2] &&
           match_experts(pattern, take(&pattern->taken, by_slot));
}

/* Fusing writes the sum alone, so every node up to it must be the pattern's, all of the pattern's
 * must be there, and none may be an output of the graph. */
static bool covers_exactly(const struct pattern *pattern, struct ggml_cgraph *graph, int first,
                           int last) {
    node_t partial_sum = pattern->misses ? NULL : pattern->sum;
    int found = 0;
    for (int i = last; i >= first; i--) {
        node_t node = ggml_graph_node(graph, i);
        if (i < last && (node->flags & GGML_TENSOR_FLAG_OUTPUT)) return false;
        if (is_view(node)) continue;
        if (partial_sum && node == partial_sum) partial_sum = node->src[0];
        else if (is_listed(&pattern->taken, node)) found++;
        else return false;
    }
    return found == pattern->taken.count;
}

int pattern_find(struct ggml_cgraph *graph, int first, struct pattern *pattern) {
    for (int last = first; last < ggml_graph_n_nodes(graph); last++)
        if (pattern_match(ggml_graph_node(graph, last), pattern) &&
            pattern->terms == pattern->ids->ne[0])
            return covers_exactly(pattern, graph, first, last) ? last : -1;
    return -1;
}

/* The cache's table has an expert's own number if the CPU is to compute it, and else -1. */
static bool are_missed_ids(node_t ids) {
    return op_of(ids) == OP_RESHAPE && op_of(ids->src[0]) == OP_GET_ROWS &&
           op_of(ids->src[0]->src[0]) == OP_NONE && ids->src[0]->src[0]->ne[0] == 1;
}

static bool match_misses(node_t outputs, struct pattern *pattern) {
    *pattern = (struct pattern){.sum = outputs, .misses = true};
    return match_experts(pattern, outputs) && are_missed_ids(pattern->ids) &&
           pattern->x->ne[1] == 1 && !pattern->form.biases[MOEKIT_DOWN] &&
           !pattern->form.output_gain;
}

/* From the end, since a scale after the last matmul is part of the pattern. */
int pattern_find_misses(struct ggml_cgraph *graph, int first, struct pattern *pattern) {
    if (!are_missed_ids(ggml_graph_node(graph, first)->src[2])) return -1;
    for (int last = ggml_graph_n_nodes(graph) - 1; last > first; last--)
        if (match_misses(ggml_graph_node(graph, last), pattern) &&
            covers_exactly(pattern, graph, first, last))
            return last;
    return -1;
}

bool pattern_match_merged_misses(node_t node, struct pattern *pattern) {
    if (op_of(node) != OP_ADD_ID || op_of(node->src[0]) != OP_ADD || !is_constant(node->src[1]) ||
        !match_misses(node->src[0]->src[1], pattern))
        return false;
    pattern->form.biases[MOEKIT_DOWN] = node->src[1];
    return node->src[1]->ne[1] == pattern->block->stacks[MOEKIT_DOWN]->tensor->ne[2];
}
