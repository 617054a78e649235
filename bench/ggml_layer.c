#include "ggml_layer.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { GRAPH_NODES = 256, MAX_TOP_K = 16 };

typedef struct ggml_tensor tensor;
typedef struct ggml_context context;

const char *const weights_names[WEIGHTS] = {
    [GATE] = "ffn_gate_exps.weight",         [UP] = "ffn_up_exps.weight",
    [GATE_UP] = "ffn_gate_up_exps.weight",   [DOWN] = "ffn_down_exps.weight",
    [LATENT_IN] = "ffn_routed_down.weight",  [LATENT_OUT] = "ffn_routed_up.weight",
    [SHARED_GATE] = "ffn_gate_shexp.weight", [SHARED_UP] = "ffn_up_shexp.weight",
    [SHARED_DOWN] = "ffn_down_shexp.weight", [ROUTER] = "ffn_gate_inp.weight",
    [ROUTER_GAIN] = "ffn_gate_inp.scale",    [INPUT_GAIN] = "pre_ffw_norm_2.weight",
    [SUM_GAIN] = "ffn_routed_norm.weight",   [DOWN_SCALES] = "ffn_down_exps.scale",
    [CORRECTION_BIAS] = "exp_probs_b.bias",
};

static const char *architecture_of(const struct gguf_context *gguf) {
    return gguf_get_val_str(gguf, gguf_find_key(gguf, "general.architecture"));
}

struct key key_of(const struct gguf_context *gguf, const char *name) {
    struct key key;
    snprintf(key.text, sizeof key.text, "%s.%s", architecture_of(gguf), name);
    return key;
}

static int64_t find_key(const struct gguf_context *gguf, const char *name) {
    return gguf_find_key(gguf, key_of(gguf, name).text);
}

moekit_status read_layer_rule(const struct gguf_context *gguf, struct layer_rule *rule,
                              moekit_error *error) {
    *rule = (struct layer_rule){
        .top_k = (int)gguf_get_val_u32(gguf, find_key(gguf, "expert_used_count")),
        .epsilon = gguf_get_val_f32(gguf, find_key(gguf, "attention.layer_norm_rms_epsilon")),
    };
    if (strcmp(architecture_of(gguf), "gemma4") == 0) rule->activation = MOEKIT_GELU_TANH;
    if (strcmp(architecture_of(gguf), "kimi-k3") == 0) {
        rule->activation = MOEKIT_SITU;
        rule->sigmoid =
            gguf_get_val_u32(gguf, find_key(gguf, "expert_gating_func")) == GATING_SIGMOID;
        rule->gate_cap = gguf_get_val_f32(gguf, find_key(gguf, "activation.situ_beta"));
        rule->up_cap = gguf_get_val_f32(gguf, find_key(gguf, "activation.situ_linear_beta"));
    }
    return mk_check_range("experts per token", rule->top_k, 1, MAX_TOP_K, error);
}

/* Returns the routing weights, [1, top_k, tokens] in ggml's order. */
static tensor *route(const struct layer *layer, const struct layer_rule *rule, tensor **ids) {
    context *c = layer->context;
    tensor *const *w = layer->weights;
    tensor *x = layer->x;
    int64_t tokens = x->ne[1];
    if (w[ROUTER_GAIN]) {
        x = ggml_scale(c, ggml_rms_norm(c, x, rule->epsilon), 1 / sqrtf((float)x->ne[0]));
        x = ggml_mul(c, x, w[ROUTER_GAIN]);
    }
    tensor *logits = ggml_mul_mat(c, w[ROUTER], x);
    tensor *scores = rule->sigmoid ? ggml_sigmoid(c, logits) : ggml_soft_max(c, logits);
    tensor *ranked = w[CORRECTION_BIAS] ? ggml_add(c, scores, w[CORRECTION_BIAS]) : scores;
    *ids = ggml_argsort_top_k(c, ranked, rule->top_k);
    tensor *chosen = ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, scores->ne[0], tokens), *ids);
    chosen = ggml_reshape_2d(c, chosen, rule->top_k, tokens);
    chosen = ggml_div(c, chosen, ggml_clamp(c, ggml_sum_rows(c, chosen), 0x1p-14F, 1e30F));
    return ggml_reshape_3d(c, chosen, 1, rule->top_k, tokens);
}

static tensor *soft_cap(context *c, tensor *values, float cap) {
    return ggml_scale(c, ggml_tanh(c, ggml_scale(c, values, 1 / cap)), cap);
}

static tensor *activate(context *c, const struct layer_rule *rule, tensor *gate, tensor *up) {
    if (rule->activation == MOEKIT_SWIGLU) return ggml_swiglu_split(c, gate, up);
    if (rule->activation == MOEKIT_GELU_TANH) return ggml_geglu_split(c, gate, up);
    tensor *activated = ggml_mul(c, soft_cap(c, gate, rule->gate_cap), ggml_sigmoid(c, gate));
    return ggml_mul(c, activated, soft_cap(c, up, rule->up_cap));
}

static tensor *half_of(context *c, tensor *both, int half) {
    return ggml_view_3d(c, both, both->ne[0] / 2, both->ne[1], both->ne[2], both->nb[1],
                        both->nb[2], half * both->nb[1] / 2);
}

/* Returns each slot's output. */
static tensor *run_experts(const struct layer *layer, const struct layer_rule *rule, tensor *x,
                           tensor *ids) {
    context *c = layer->context;
    tensor *const *w = layer->weights;
    int64_t tokens = x->ne[1];
    x = ggml_reshape_3d(c, x, x->ne[0], 1, tokens);
    tensor *both = w[GATE_UP] ? ggml_mul_mat_id(c, w[GATE_UP], x, ids) : NULL;
    tensor *gate = both ? half_of(c, both, 0) : ggml_mul_mat_id(c, w[GATE], x, ids);
    tensor *up = both ? half_of(c, both, 1) : ggml_mul_mat_id(c, w[UP], x, ids);
    tensor *outputs = ggml_mul_mat_id(c, w[DOWN], activate(c, rule, gate, up), ids);
    if (!w[DOWN_SCALES]) return outputs;
    int64_t experts = w[DOWN]->ne[2];
    tensor *scales = ggml_reshape_3d(c, w[DOWN_SCALES], 1, experts, 1);
    scales = ggml_get_rows(c, ggml_repeat_4d(c, scales, 1, experts, tokens, 1), ids);
    return ggml_mul(c, outputs, scales);
}

static tensor *sum_slots(const struct layer *layer, tensor *slots) {
    ggml_build_forward_expand(layer->graph, slots);
    tensor *views[MAX_TOP_K] = {0};
    for (int k = 0; k < slots->ne[1]; k++) {
        views[k] = ggml_view_2d(layer->context, slots, slots->ne[0], slots->ne[2], slots->nb[2],
                                k * slots->nb[1]);
        ggml_build_forward_expand(layer->graph, views[k]);
    }
    tensor *sum = views[0];
    for (int k = 1; k < slots->ne[1]; k++) sum = ggml_add(layer->context, sum, views[k]);
    return sum;
}

void build_graph(struct layer *layer, const struct layer_rule *rule, int64_t tokens) {
    size_t bytes =
        GRAPH_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(GRAPH_NODES, false);
    context *c = layer->context =
        ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    layer->graph = ggml_new_graph_custom(c, GRAPH_NODES, false);
    tensor **w = layer->weights;
    tensor *x = layer->x = ggml_new_tensor_2d(c, GGML_TYPE_F32, w[ROUTER]->ne[0], tokens);
    ggml_set_input(x);

    tensor *ids = NULL;
    tensor *chosen = route(layer, rule, &ids);
    ggml_build_forward_expand(layer->graph, chosen);

    tensor *z = w[LATENT_IN] ? ggml_mul_mat(c, w[LATENT_IN], x) : x;
    if (w[INPUT_GAIN]) z = ggml_mul(c, ggml_rms_norm(c, z, rule->epsilon), w[INPUT_GAIN]);
    tensor *y = sum_slots(layer, ggml_mul(c, run_experts(layer, rule, z, ids), chosen));
    if (w[SUM_GAIN]) y = ggml_mul(c, ggml_rms_norm(c, y, rule->epsilon), w[SUM_GAIN]);
    if (w[LATENT_OUT]) y = ggml_mul_mat(c, w[LATENT_OUT], y);
    if (w[SHARED_DOWN]) {
        tensor *gate = ggml_mul_mat(c, w[SHARED_GATE], x);
        tensor *h = activate(c, rule, gate, ggml_mul_mat(c, w[SHARED_UP], x));
        y = ggml_add(c, y, ggml_mul_mat(c, w[SHARED_DOWN], h));
    }
    layer->y = y;
    ggml_set_output(y);
    ggml_build_forward_expand(layer->graph, y);
}
