#include "activations.h"

#include <math.h>

static bool is_positive(float value) { return value > 0 && isfinite(value); }

/* The gated activations that are one node. */
static bool match_glu(node_t node, struct activation_match *found) {
    static const struct {
        const char *name;
        moekit_activation kind;
        bool has_limit;
    } known[] = {
        {"SWIGLU", MOEKIT_SWIGLU, false},
        {"SWIGLU_CLAMP", MOEKIT_SWIGLU, true},
        {"SWIGLU_OAI", MOEKIT_GPT_OSS_GLU, true},
        {"GEGLU", MOEKIT_GELU_TANH, false},
        {"REGLU", MOEKIT_RELU, false},
    };
    struct activation *activation = &found->activation;
    found->gate = take(found->taken, node);
    found->up = node->src[1];
    for (size_t i = 0; found->up && i < sizeof known / sizeof *known; i++) {
        if (strcmp(ggml_glu_op_name(ggml_get_glu_op(node)), known[i].name) != 0) continue;
        bool has_alpha = known[i].kind == MOEKIT_GPT_OSS_GLU;
        activation->kind = known[i].kind;
        if (has_alpha) activation->alpha = parameter(node, 2);
        if (known[i].has_limit) activation->limit = parameter(node, 3);
        return (!has_alpha || is_positive(activation->alpha)) &&
               (!known[i].has_limit || is_positive(activation->limit));
    }
    return false;
}

/* min(silu(gate), L) * clamp(up, -L, L) */
static bool match_limited_silu(node_t gate, node_t up, struct activation_match *found) {
    if (op_of(up) != OP_CLAMP || !is_unary(gate->src[0], UNARY_SILU)) return false;
    float limit = parameter(gate, 1);
    found->activation =
        (struct activation){.kind = MOEKIT_SWIGLU, .limit = limit, .limit_after_activation = true};
    found->gate = take(found->taken, take(found->taken, gate));
    found->up = take(found->taken, up);
    return is_positive(limit) && parameter(gate, 0) == -INFINITY && parameter(up, 0) == -limit &&
           parameter(up, 1) == limit;
}

/* A SCALE node can add a number too. */
static bool only_scales(node_t node) { return op_of(node) == OP_SCALE && parameter(node, 1) == 0; }

/* If `node` is c tanh(v / c), sets `cap` to c and returns v. Otherwise it is its own v. */
static node_t take_cap(node_t node, float *cap, struct node_list *taken) {
    if (!only_scales(node) || !is_unary(node->src[0], UNARY_TANH)) return node;
    node_t inner = node->src[0]->src[0];
    float outer = parameter(node, 0);
    if (!is_positive(outer) || !only_scales(inner) || parameter(inner, 0) != 1 / outer) return node;
    *cap = outer;
    return take(taken, take(taken, take(taken, node)));
}

/* (cap(gate) * sigmoid(gate)) * cap(up) */
static bool match_situ(node_t gate, node_t up, struct activation_match *found) {
    node_t sigmoid = gate->src[1];
    if (!is_unary(sigmoid, UNARY_SIGMOID)) return false;
    found->activation.kind = MOEKIT_SITU;
    found->gate = take_cap(take(found->taken, gate), &found->activation.gate_cap, found->taken);
    found->up = take_cap(up, &found->activation.up_cap, found->taken);
    return take(found->taken, sigmoid) == found->gate;
}

static bool match_ungated(node_t node, struct activation_match *found) {
    bool squared = op_of(node) == OP_SQR;
    if (squared) node = take(found->taken, node);
    bool relu = is_unary(node, UNARY_RELU);
    if (!relu && (squared || !is_unary(node, UNARY_GELU))) return false;
    found->activation.kind = squared ? MOEKIT_RELU_SQUARED : relu ? MOEKIT_RELU : MOEKIT_GELU_TANH;
    found->up = take(found->taken, node);
    return true;
}

bool match_activation(node_t node, struct activation_match *found) {
    if (op_of(node) == OP_GLU) return match_glu(node, found);
    if (op_of(node) != OP_MUL) return match_ungated(node, found);
    node_t gate = take(found->taken, node), up = node->src[1];
    if (op_of(gate) == OP_CLAMP) return match_limited_silu(gate, up, found);
    return op_of(gate) == OP_MUL && match_situ(gate, up, found);
}
