/* The graph that llama.cpp builds for an MoE layer of qwen3moe, gemma4 or kimi-k3. */
#ifndef MK_BENCH_GGML_LAYER_H
#define MK_BENCH_GGML_LAYER_H

#include "base/error.h"
#include <ggml.h>
#include <gguf.h>
#include <moekit/layer.h>

/* Those before ROUTER are matrices that ggml may repack. */
enum weights {
    GATE,
    UP,
    GATE_UP,
    DOWN,
    LATENT_IN,
    LATENT_OUT,
    SHARED_GATE,
    SHARED_UP,
    SHARED_DOWN,
    ROUTER,
    ROUTER_GAIN,
    INPUT_GAIN,
    SUM_GAIN,
    DOWN_SCALES,
    CORRECTION_BIAS,
    WEIGHTS
};

/* What follows "blk.N." */
extern const char *const weights_names[WEIGHTS];

enum { GATING_SIGMOID = 2 }; /* a value of the key expert_gating_func */

struct key {
    char text[96];
};

/* The key with the file's architecture before it. */
struct key key_of(const struct gguf_context *gguf, const char *name);

struct layer_rule {
    int top_k;
    bool sigmoid;
    moekit_activation activation;
    float epsilon, gate_cap, up_cap;
};

moekit_status read_layer_rule(const struct gguf_context *gguf, struct layer_rule *rule,
                              moekit_error *error);

struct layer {
    struct ggml_tensor *weights[WEIGHTS]; /* NULL for those that the architecture lacks */
    struct ggml_context *context;
    struct ggml_cgraph *graph;
    struct ggml_tensor *x, *y;
};

/* Fills in the rest of a layer that has its weights. */
void build_graph(struct layer *layer, const struct layer_rule *rule, int64_t tokens);

#endif
