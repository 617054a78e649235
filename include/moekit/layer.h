/* An MoE layer: how to describe one over your own memory, and how to run it. Activations are dense
 * f32 arrays with one row per token. */
#ifndef MOEKIT_LAYER_H
#define MOEKIT_LAYER_H

#include <moekit/matrix.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum moekit_score {
    MOEKIT_SCORE_SOFTMAX = 0, /* over all experts */
    MOEKIT_SCORE_SIGMOID = 1,
    MOEKIT_SCORE_SQRT_SOFTPLUS = 2,
    MOEKIT_SCORE_WINNERS_SOFTMAX = 3, /* the top k logits, with a softmax over only those */
    /* Phi's rule. Each slot takes the best remaining logit m, and weighs it by a softmax over the
     * remaining logits l with m - l <= 2 * jitter * max(|l|, m). */
    MOEKIT_SCORE_SPARSEMIXER = 4,
} moekit_score;

typedef enum moekit_group_rank {
    MOEKIT_GROUP_BEST_TWO = 0, /* a group scores the sum of its two best selection scores */
    MOEKIT_GROUP_BEST = 1,
} moekit_group_score;

typedef moekit_group_score moekit_group_rank; /* its earlier name */

/* The routing rule. A token's logits become scores, and each score plus its correction bias is that
 * expert's selection score. The `top_k` experts with the highest selection scores are chosen. Their
 * scores, without the bias, become the routing weights.
 *
 * Ties go to the lower group and the lower id. A `renormalize_epsilon` of 0 means 1e-20. */
typedef struct moekit_routing {
    size_t size;
    int64_t experts;
    MOEKIT_RENAMED(int64_t, top_k, slots); /* experts per token */
    moekit_score score;
    MOEKIT_RENAMED(moekit_group_score, group_score, group_rank);
    /* Experts are chosen only from the best `groups_used` of `groups` equal groups. 0 means no
     * groups. */
    int64_t groups, groups_used;
    float temperature;            /* divides the logits; 0 means 1 */
    float scale;                  /* multiplies the routing weights last; 0 means 1 */
    bool renormalize;             /* divide the chosen experts' scores by their sum */
    const float *correction_bias; /* [experts] or NULL */
    const int32_t *token_experts; /* [vocabulary, top_k] or NULL: the token id picks the experts */
    int64_t vocabulary;
    /* The last `fixed_experts` experts are chosen by every token, and take its last slots. They
     * count in `experts` and `top_k`, are weighed with the winners, and have no correction bias, so
     * `correction_bias` is that much shorter. */
    int64_t fixed_experts;
    float logit_cap;           /* c turns a logit l into c tanh(l / c) first; 0 means no cap */
    float jitter;              /* see MOEKIT_SCORE_SPARSEMIXER */
    float renormalize_epsilon; /* is added to the sum that `renormalize` divides by */
    bool bias_on_logits;       /* the selection score is the logit plus the correction bias */
} moekit_routing;

static inline moekit_routing moekit_default_routing(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_routing);
}

/* A limit L first clamps the inputs: gate = min(gate, L) and up = clamp(up, -L, L). With
 * `limit_after_activation` it caps the activated gate instead: min(silu(gate), L) * up.
 *
 * Squared ReLU, GELU and ReLU are gated if the experts have gate matrices: f(gate) * up. Without
 * them they are f(up). The others need a gate. */
typedef enum moekit_activation {
    MOEKIT_SWIGLU = 0,       /* silu(gate) * up */
    MOEKIT_GPT_OSS_GLU = 1,  /* gate * sigmoid(alpha * gate) * (up + 1) */
    MOEKIT_RELU_SQUARED = 2, /* f(v) = max(v, 0)^2 */
    MOEKIT_GELU_TANH = 3,    /* f(v) = v / 2 * (1 + tanh(sqrt(2 / pi) * (v + 0.044715 v^3))) */
    MOEKIT_RELU = 4,         /* f(v) = max(v, 0) */
    /* cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap), where cap(v, c) = c tanh(v / c) and
     * cap(v, 0) = v */
    MOEKIT_SITU = 5,
} moekit_activation;

/* An RMS norm: v / sqrt(mean(v^2) + epsilon) * (gain_offset + gain). */
typedef struct moekit_norm {
    size_t size;
    /* [1, width], or NULL for a gain of 1. The routed experts' output norm may have a row for each
     * expert. */
    const moekit_matrix *gain;
    float epsilon;
    float gain_offset; /* 1 for the models that store their gains minus 1 */
    bool gain_first;   /* multiply by the gain before the norm instead of after it */
} moekit_norm;

static inline moekit_norm moekit_default_norm(void) { MOEKIT_RETURN_DEFAULTS(moekit_norm); }

/* A part of a file that the caller has mapped into memory. Matrices whose bytes lie in it are read
 * from the file instead, so that they are not held twice and a read error does not raise a
 * signal. */
typedef struct moekit_mapping {
    size_t size;
    const char *path;
    const void *address;
    int64_t offset, bytes; /* `address` maps the file's byte at `offset` */
} moekit_mapping;

static inline moekit_mapping moekit_default_mapping(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_mapping);
}

/* Sizes follow from the matrices. Formats may differ from one matrix to the next. With every
 * optional part, a layer computes:
 *
 *     ids, w = routing(router * router_norm(x))
 *     z      = input_norm(latent_in * x)
 *     s      = the sum over the chosen e of w_e * output_norm(expert_e(z))
 *     y      = final_norm(latent_out * sum_norm(s) + shared_output_norm(shared(x)))
 *
 * The latent matrices load when the layer is made, and neither a cache nor `quantize` applies to
 * them. With `final_norm`, the routed and the shared experts cannot be run separately. With
 * `weight_on_input`, gate and up take no bias. Identity experts go with neither `output_norm`
 * nor fixed experts. */
typedef struct moekit_layer_spec {
    size_t size;
    const moekit_routing *routing;
    const moekit_matrix *router;           /* [experts, hidden]; NULL if you route yourself */
    const moekit_matrix *gate, *up, *down; /* arrays with one matrix per expert */
    const moekit_matrix *shared_gate, *shared_up, *shared_down; /* the shared expert, or NULL */
    /* [1, hidden] or NULL. The sigmoid of its output multiplies the shared expert's. */
    const moekit_matrix *shared_router;
    float limit, shared_limit; /* see moekit_activation; 0 means no limit */
    moekit_activation activation;
    int32_t padding;
    int64_t index;                  /* the layer's number in messages, profiles and traces */
    const moekit_mapping *mappings; /* an array, or NULL */
    int64_t mapping_count;
    /* With both, the routed experts work in a latent width: [latent, hidden], [hidden, latent]. */
    const moekit_matrix *latent_in, *latent_out;
    const moekit_norm *router_norm, *input_norm, *output_norm, *shared_output_norm, *sum_norm,
        *final_norm; /* each may be NULL */
    /* The last `identity_experts` of the routing's experts return their input. They have no entry
     * in `gate`, `up` and `down`. */
    int64_t identity_experts;
    float alpha;            /* see MOEKIT_GPT_OSS_GLU; 0 means 1.702 */
    float gate_cap, up_cap; /* see MOEKIT_SITU */
    bool limit_after_activation;
    bool weight_on_input; /* s is the sum of expert_e(w_e * z) */
} moekit_layer_spec;

static inline moekit_layer_spec moekit_default_layer_spec(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_layer_spec);
}

typedef struct moekit_layer_info {
    size_t size;
    int64_t hidden;
    MOEKIT_RENAMED(int64_t, intermediate_size, width);
    MOEKIT_RENAMED(int64_t, shared_intermediate_size, shared_width); /* 0 if there is none */
    int64_t experts;
    MOEKIT_RENAMED(int64_t, top_k, slots);
    int64_t groups, groups_used;
    int64_t vocabulary; /* above 0 if token ids pick the experts */
    moekit_score score;
    MOEKIT_RENAMED(moekit_group_score, group_score, group_rank);
    moekit_activation activation;
    float temperature, scale, limit, shared_limit;
    bool renormalize, has_correction_bias, has_shared_router;
    moekit_format router_format;
    moekit_format formats[3], shared_formats[3];  /* of gate, up and down in the first expert */
    int64_t bytes;                                /* of all matrices, as the source stores them */
    int64_t bytes_per_token;                      /* of those that one token uses */
    int64_t packed_bytes, packed_bytes_per_token; /* the same in memory, once loaded */
    int64_t latent_size;                          /* 0 if the routed experts work in `hidden` */
    int64_t identity_experts, fixed_experts;      /* both count in `experts` */
    float alpha, gate_cap, up_cap, logit_cap, jitter, renormalize_epsilon;
    bool gated, limit_after_activation, weight_on_input, bias_on_logits;
    bool has_router_norm, has_input_norm, has_output_norm, has_shared_output_norm, has_sum_norm,
        has_final_norm;
} moekit_layer_info;

static inline moekit_layer_info moekit_default_layer_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_layer_info);
}

/* Any number of threads may use one layer at once, each with a workspace of its own. */
typedef struct moekit_layer moekit_layer;

/* The structs, the routing tables and both routers are copied. An expert's weights are read and
 * packed on its first use, so they must stay valid until moekit_layer_load() has succeeded or the
 * layer is freed. With a cache, and in reference precision, they must outlive the layer. `options`
 * may be NULL.
 */
MOEKIT_API moekit_status moekit_layer_create(const moekit_layer_spec *spec,
                                             const moekit_options *options, moekit_layer **layer,
                                             moekit_error *error);

/* Loads every expert now instead of on first use. With a cache, it loads as many as there is room
 * for. */
MOEKIT_API moekit_status moekit_layer_load(const moekit_layer *layer, moekit_error *error);

MOEKIT_API void moekit_layer_describe(const moekit_layer *layer, moekit_layer_info *info);

/* Returns the layer's own rule and tables, which are valid until the layer is freed. */
MOEKIT_API const moekit_routing *moekit_layer_routing(const moekit_layer *layer);

/* Copies out the router as floats: `weights` [experts, hidden], with any scales and factor applied,
 * and `bias` [experts], which is zeros if it has none. Either may be NULL. Fails for a layer that
 * was made without a router. */
MOEKIT_API moekit_status moekit_layer_read_router(const moekit_layer *layer, float *weights,
                                                  float *bias, moekit_error *error);

MOEKIT_API void moekit_layer_free(moekit_layer *layer);

/* y = layer(x), both [tokens, hidden]; they may be the same array. `token_ids` is [tokens], and may
 * be NULL unless token ids pick the experts. On the CPU, a token's result has the same bits
 * whatever the number of threads and whichever tokens share the call; for a device, see device.h.
 * After a failure y is unspecified. */
MOEKIT_API moekit_status moekit_forward(const moekit_layer *layer, moekit_workspace *workspace,
                                        const float *x, const int32_t *token_ids, int64_t tokens,
                                        float *y, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
