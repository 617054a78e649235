#include "pattern.h"

#include "buffer.h"
#include <math.h>

typedef const struct ggml_tensor *node_t;

/* A matmul with what follows it: scale * (stack . input) + bias. */
struct matmul {
    const struct weights *stack;
    node_t input, scales, biases;
};

bool is_view(node_t node) {
    return op_of(node) == OP_NONE || op_of(node) == OP_VIEW || op_of(node) == OP_RESHAPE ||
           op_of(node) == OP_PERMUTE || op_of(node) == OP_TRANSPOSE;
}

bool has_float_rows(node_t node) {
    return node->type == GGML_TYPE_F32 && node->nb[0] == sizeof(float);
}

bool is_expert_matmul(node_t node) {
    return op_of(node) == OP_MUL_MAT_ID && is_in_our_buffer(node->src[0]) &&
           is_stack(role_of(node->src[0])) && has_float_rows(node->src[1]);
}

static float parameter(node_t node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

/* Floats of the model that a layer can point to. */
static bool is_constant(node_t node) {
    return op_of(node) == OP_NONE && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
           node->buffer && ggml_backend_buffer_is_host(node->buffer) &&
           ggml_backend_buffer_get_usage(node->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool is_scale_lookup(node_t node) {
    if (op_of(node) == OP_GET_ROWS) node = node->src[0];
    if (op_of(node) != OP_REPEAT || node->ne[0] != 1 || op_of(node->src[0]) != OP_RESHAPE)
        return false;
    node_t scales = node->src[0]->src[0];
    return is_constant(scales) && strstr(scales->name, "_exps.scale");
}

static bool is_slot(node_t view, node_t whole, int64_t slot) {
    return op_of(view) == OP_VIEW && view->src[0] == whole && view->ne[0] == whole->ne[0] &&
           view->ne[1] == whole->ne[2] && view->ne[2] == 1 && view->nb[1] == whole->nb[2] &&
           view->view_offs == slot * whole->nb[1];
}

node_t summed_tensor(node_t node, int64_t *terms) {
    *terms = 1;
    if (op_of(node) == OP_CONT) {
        node_t view = node->src[0];
        return is_slot(view, view->src[0], 0) && ggml_are_same_shape(node, view) ? view->src[0]
                                                                                 : NULL;
    }
    if (op_of(node) != OP_ADD || op_of(node->src[1]) != OP_VIEW) return NULL;
    node_t whole = node->src[1]->src[0];
    for (node_t add = node; op_of(add) == OP_ADD; add = add->src[0]) ++*terms;
    for (int64_t slot = *terms - 1; slot > 0; slot--, node = node->src[0])
        if (!is_slot(node->src[1], whole, slot)) return NULL;
    return is_slot(node, whole, 0) ? whole : NULL;
}

/* Adds a node to the pattern, and steps to its first source. */
static node_t take(struct pattern *pattern, node_t node) {
    if (pattern->node_count < MAX_PATTERN_NODES) pattern->nodes[pattern->node_count] = node;
    pattern->node_count++;
    return node->src[0];
}

static bool uses_ids(struct pattern *pattern, node_t ids) {
    if (!pattern->ids) pattern->ids = ids;
    return pattern->ids == ids;
}

/* Some models divide a matmul's input by a number and multiply its result by the same, to keep
 * within half precision. Both cancel. */
static bool match_rescaling(struct pattern *pattern, node_t divisor, struct matmul *matmul) {
    if (op_of(matmul->input) != OP_DIV || matmul->input->src[1] != divisor) return false;
    matmul->input = take(pattern, matmul->input);
    while (divisor && divisor != matmul->input && pattern->node_count <= MAX_PATTERN_NODES)
        divisor = take(pattern, divisor);
    return divisor == matmul->input;
}

static bool match_matmul(struct pattern *pattern, node_t node, struct matmul *matmul) {
    *matmul = (struct matmul){0};
    node_t divisor = NULL;
    if (op_of(node) == OP_ADD_ID) {
        matmul->biases = node->src[1];
        if (!is_constant(matmul->biases) || !uses_ids(pattern, node->src[2])) return false;
        node = take(pattern, node);
    }
    if (op_of(node) == OP_MUL && is_unary(node->src[1], UNARY_EXP)) {
        divisor = node->src[1];
        if (divisor->ne[0] != 1) return false;
        node = take(pattern, node);
    }
    if (op_of(node) == OP_MUL) {
        node_t lookup = node->src[1];
        if (op_of(lookup) != OP_GET_ROWS || !is_scale_lookup(lookup) ||
            !uses_ids(pattern, lookup->src[1]))
            return false;
        matmul->scales = take(pattern, take(pattern, lookup))->src[0];
        node = take(pattern, node);
    }
    if (!is_expert_matmul(node) || !uses_ids(pattern, node->src[2])) return false;
    node_t stack = take(pattern, node);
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
    return !gate || (match_matmul(pattern, gate, &gates) && gates.input == ups.input &&
                     adopt(pattern, &gates, MOEKIT_GATE));
}

static bool is_limit(float limit) { return limit > 0 && isfinite(limit); }

static bool match_glu(struct pattern *pattern, node_t node) {
    struct form *form = &pattern->form;
    const char *name = ggml_glu_op_name(ggml_get_glu_op(node));
    bool oss = strcmp(name, "SWIGLU_OAI") == 0 && parameter(node, 2) == 1.702F;
    if (oss || strcmp(name, "SWIGLU_CLAMP") == 0) {
        form->limit = parameter(node, 3);
        if (!is_limit(form->limit)) return false;
    } else if (strcmp(name, "SWIGLU") != 0) {
        return false;
    }
    form->activation = oss ? MOEKIT_GPT_OSS_GLU : MOEKIT_SWIGLU;
    return node->src[1] && match_gate_and_up(pattern, take(pattern, node), node->src[1]);
}

/* min(silu(gate), L) * clamp(up, -L, L) */
static bool match_limited_silu(struct pattern *pattern, node_t node) {
    node_t gate = take(pattern, node), up = node->src[1];
    if (op_of(gate) != OP_CLAMP || op_of(up) != OP_CLAMP) return false;
    float limit = parameter(gate, 1);
    pattern->form.limit = limit;
    pattern->form.limits_silu = true;
    return is_limit(limit) && parameter(gate, 0) == -INFINITY && parameter(up, 0) == -limit &&
           parameter(up, 1) == limit && is_unary(gate->src[0], UNARY_SILU) &&
           match_gate_and_up(pattern, take(pattern, take(pattern, gate)), take(pattern, up)) &&
           !pattern->form.biases[MOEKIT_UP];
}

static bool match_activation(struct pattern *pattern, node_t node) {
    if (op_of(node) == OP_GLU) return match_glu(pattern, node);
    if (op_of(node) == OP_MUL) return match_limited_silu(pattern, node);
    pattern->form.activation = MOEKIT_RELU_SQUARED;
    return op_of(node) == OP_SQR && is_unary(node->src[0], UNARY_RELU) &&
           match_gate_and_up(pattern, NULL, take(pattern, take(pattern, node)));
}

static bool match_experts(struct pattern *pattern, node_t node) {
    struct matmul down;
    if (!match_matmul(pattern, node, &down)) return false;
    pattern->block = down.stack->block;
    return adopt(pattern, &down, MOEKIT_DOWN) && match_activation(pattern, down.input) &&
           pattern->x->ne[1] == 1 && pattern->node_count <= MAX_PATTERN_NODES;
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
           match_experts(pattern, take(pattern, by_slot));
}

static bool has_node(const struct pattern *pattern, node_t node) {
    for (int i = 0; i < pattern->node_count; i++)
        if (pattern->nodes[i] == node) return true;
    return false;
}

/* Fusing writes the sum alone, so every node up to it must be the pattern's, all of the pattern's
 * must be there, and none may be an output of the graph. */
static bool covers_exactly(const struct pattern *pattern, struct ggml_cgraph *graph, int first,
                           int last) {
    node_t partial_sum = pattern->sum;
    int found = 0;
    for (int i = last; i >= first; i--) {
        node_t node = ggml_graph_node(graph, i);
        if (i < last && (node->flags & GGML_TENSOR_FLAG_OUTPUT)) return false;
        if (is_view(node)) continue;
        if (node == partial_sum) partial_sum = node->src[0];
        else if (has_node(pattern, node)) found++;
        else return false;
    }
    return found == pattern->node_count;
}

int pattern_find(struct ggml_cgraph *graph, int first, struct pattern *pattern) {
    for (int last = first; last < ggml_graph_n_nodes(graph); last++)
        if (pattern_match(ggml_graph_node(graph, last), pattern) &&
            pattern->terms == pattern->ids->ne[0])
            return covers_exactly(pattern, graph, first, last) ? last : -1;
    return -1;
}
