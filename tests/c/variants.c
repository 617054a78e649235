#include "variants.h"

enum part {
    LATENT = 1 << 0,
    ROUTER_NORM = 1 << 1,
    INPUT_NORM = 1 << 2,
    OUTPUT_NORM = 1 << 3,
    GAIN_BY_EXPERT = 1 << 4, /* of the output norm, and it comes before the norm */
    SHARED_OUTPUT_NORM = 1 << 5,
    SUM_NORM = 1 << 6,
    FINAL_NORM = 1 << 7,
    IDENTITY = 1 << 8,
    WEIGHT_ON_INPUT = 1 << 9,
    NO_GATE = 1 << 10,
    NO_SHARED = 1 << 11,
    LATE_LIMIT = 1 << 12,
    FIXED = 1 << 13,
    BIAS_ON_LOGITS = 1 << 14,
    LOGIT_CAP = 1 << 15,
    SPARSEMIXER = 1 << 16,
};

static const struct row {
    const char *name;
    unsigned parts;
    moekit_activation activation;
} rows[] = {
    {"GeGLU", .activation = MOEKIT_GELU_TANH},
    {"GELU without a gate", NO_GATE, MOEKIT_GELU_TANH},
    {"a ReLU gate", .activation = MOEKIT_RELU},
    {"a squared ReLU gate", .activation = MOEKIT_RELU_SQUARED},
    {"soft caps", .activation = MOEKIT_SITU},
    {"another alpha", .activation = MOEKIT_GPT_OSS_GLU},
    {"a limit after the SiLU", .parts = LATE_LIMIT},
    {"the weight on the input", .parts = WEIGHT_ON_INPUT},
    {"fixed experts", .parts = FIXED | NO_SHARED},
    {"a bias on the logits", .parts = BIAS_ON_LOGITS},
    {"capped logits", .parts = LOGIT_CAP},
    {"sparsemixer", .parts = SPARSEMIXER},
    {"a router norm", .parts = ROUTER_NORM},
    {"identity experts", .parts = IDENTITY},
    {"an output norm", .parts = OUTPUT_NORM | NO_SHARED},
    {"a gain for each expert", .parts = OUTPUT_NORM | GAIN_BY_EXPERT | SHARED_OUTPUT_NORM},
    {"Nemotron's latent experts", LATENT | NO_GATE, MOEKIT_RELU_SQUARED},
    {"Kimi's latent experts", LATENT | SUM_NORM, MOEKIT_SITU},
    {"Gemma's norms", ROUTER_NORM | INPUT_NORM | SUM_NORM | NO_SHARED, MOEKIT_GELU_TANH},
    {"all norms", .parts = LATENT | ROUTER_NORM | INPUT_NORM | OUTPUT_NORM | SHARED_OUTPUT_NORM |
                           SUM_NORM | FINAL_NORM},
    {"latent identity experts", .parts = LATENT | INPUT_NORM | IDENTITY | WEIGHT_ON_INPUT},
};

static const moekit_matrix *matrices_of(const char *recipe, int64_t count, int64_t height,
                                        int64_t width) {
    moekit_matrix *matrices = TAKE(moekit_matrix, count);
    for (int64_t i = 0; i < count; i++) matrices[i] = *matrix_of(recipe, height, width);
    return matrices;
}

static const moekit_norm *norm_if(bool wanted, int64_t gains, int64_t width) {
    if (!wanted) return NULL;
    moekit_matrix *gain = TAKE(moekit_matrix, 1);
    *gain = moekit_dense_matrix(MOEKIT_F32, gains, width, random_floats(gains * width, 0.2F));
    moekit_norm *norm = TAKE(moekit_norm, 1);
    *norm = (moekit_norm){sizeof *norm, gain, 0.01F, .gain_offset = 1, .gain_first = gains > 1};
    return norm;
}

static const moekit_routing *routing_for(unsigned parts) {
    moekit_routing *routing = TAKE(moekit_routing, 1);
    *routing = (moekit_routing){sizeof *routing, VARIANT_EXPERTS, VARIANT_TOP_K,
                                .renormalize = !(parts & SPARSEMIXER)};
    if (parts & (FIXED | BIAS_ON_LOGITS)) {
        routing->score = MOEKIT_SCORE_SIGMOID;
        routing->fixed_experts = parts & FIXED ? 1 : 0;
        routing->bias_on_logits = parts & BIAS_ON_LOGITS;
        routing->correction_bias = random_floats(VARIANT_EXPERTS - routing->fixed_experts, 0.3F);
        routing->renormalize_epsilon = 0.1F;
    }
    if (parts & LOGIT_CAP) routing->logit_cap = 1.5F;
    if (parts & SPARSEMIXER) {
        routing->score = MOEKIT_SCORE_SPARSEMIXER;
        routing->jitter = 0.3F;
    }
    return routing;
}

static void add_activation(const struct row *row, moekit_layer_spec *spec) {
    spec->activation = row->activation;
    if (row->activation == MOEKIT_GPT_OSS_GLU) spec->alpha = 1.2F;
    if (row->activation == MOEKIT_SITU) {
        spec->gate_cap = 0.9F;
        spec->up_cap = 1.4F;
    }
    if (row->parts & LATE_LIMIT) {
        spec->limit_after_activation = true;
        spec->limit = 0.6F;
        spec->shared_limit = 0.9F;
    }
    if (row->parts & NO_GATE) spec->gate = spec->shared_gate = NULL;
}

bool variant_at(int index, const char *recipe, struct variant_sizes sizes,
                struct variant *variant) {
    if (index >= MK_COUNT(rows)) return false;
    unsigned parts = rows[index].parts;
    int64_t hidden = sizes.hidden;
    int64_t width = parts & LATENT ? sizes.latent : hidden;
    int64_t identity_experts = parts & IDENTITY ? 2 : 0;
    int64_t stored = VARIANT_EXPERTS - identity_experts;
    moekit_layer_spec *spec = TAKE(moekit_layer_spec, 1);
    *spec = (moekit_layer_spec){
        .size = sizeof *spec,
        .routing = routing_for(parts),
        .router = matrix_of("F32", VARIANT_EXPERTS, hidden),
        .gate = matrices_of(recipe, stored, sizes.intermediate, width),
        .up = matrices_of(recipe, stored, sizes.intermediate, width),
        .down = matrices_of(recipe, stored, width, sizes.intermediate),
        .router_norm = norm_if(parts & ROUTER_NORM, 1, hidden),
        .input_norm = norm_if(parts & INPUT_NORM, 1, width),
        .output_norm = norm_if(parts & OUTPUT_NORM, parts & GAIN_BY_EXPERT ? stored : 1, width),
        .shared_output_norm = norm_if(parts & SHARED_OUTPUT_NORM, 1, hidden),
        .sum_norm = norm_if(parts & SUM_NORM, 1, width),
        .final_norm = norm_if(parts & FINAL_NORM, 1, hidden),
        .identity_experts = identity_experts,
        .weight_on_input = parts & WEIGHT_ON_INPUT,
    };
    if (!(parts & NO_SHARED)) {
        spec->shared_gate = matrix_of(recipe, 2 * sizes.intermediate, hidden);
        spec->shared_up = matrix_of(recipe, 2 * sizes.intermediate, hidden);
        spec->shared_down = matrix_of(recipe, hidden, 2 * sizes.intermediate);
        spec->shared_router = index % 2 ? matrix_of("F32", 1, hidden) : NULL;
    }
    if (parts & LATENT) {
        spec->latent_in = matrix_of(recipe, width, hidden);
        spec->latent_out = matrix_of(recipe, hidden, width);
    }
    add_activation(&rows[index], spec);
    bool trains = !(parts & (IDENTITY | WEIGHT_ON_INPUT | LOGIT_CAP | SPARSEMIXER));
    *variant = (struct variant){rows[index].name, trains, spec};
    return true;
}
