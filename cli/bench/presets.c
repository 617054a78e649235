#include "bench/presets.h"

#include "base/numbers.h"
#include <stdlib.h>

static const struct preset presets[] = {
    {"qwen3-30b-a3b", "Q4_K", 2048, 768, 128, 8, .shared_intermediate_size = 0},
    {"qwen3-next", "Q4_K", 2048, 512, 512, 10, 512, .shared_router = true},
    {"qwen4-exp", "Q4_0", 2560, 640, 512, 10, 640, .shared_router = true},
    {"gpt-oss-20b", "MXFP4", 2880, 2880, 32, 4, 0, MOEKIT_SCORE_WINNERS_SOFTMAX, MOEKIT_GPT_OSS_GLU,
     .limit = 7},
    {"deepseek-v4-flash", "MXFP4", 4096, 2048, 256, 6, 2048, MOEKIT_SCORE_SQRT_SOFTPLUS,
     .limit = 10},
    {"glm-5.2", "Q4_K", 6144, 2048, 256, 8, 2048, .score = MOEKIT_SCORE_SIGMOID},
    {"mixtral-8x7b", "Q4_K", 4096, 14336, 8, 2, .shared_intermediate_size = 0},
    {"olmoe", "Q4_K", 2048, 1024, 64, 8, .shared_intermediate_size = 0},
    {"granite-1b", "Q8_0", 1024, 512, 32, 8, .shared_intermediate_size = 0},
    /* Rows of 704 hold no whole block of Q4_K, so llama-quantize falls back on Q5_0 for them. */
    {"gemma-4-26b-a4b", "Q4_K+Q5_0", 2816, 704, 128, 8, .activation = MOEKIT_GELU_TANH,
     .input_norms = true, .architecture = "gemma4"},
    /* The model has 896 experts, which take 16 GB a layer. */
    {"kimi-k3", "MXFP4", 7168, 3072, 64, 16, 6144, MOEKIT_SCORE_SIGMOID, MOEKIT_SITU,
     .latent_size = 3584, .gate_cap = 4, .up_cap = 25, .dense_format = "Q8_0",
     .architecture = "kimi-k3"},
};

static const struct recipe floats = {.weights = MOEKIT_F32};

const struct preset *preset_at(int index) {
    return index < MK_COUNT(presets) ? &presets[index] : NULL;
}

moekit_status find_preset(const char *name, const struct preset **preset, moekit_error *error) {
    for (int i = 0; (*preset = preset_at(i)) != NULL; i++)
        if (!strcmp(name, (*preset)->name)) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "unknown preset '%s'", name);
}

static moekit_status random_expert(const struct recipe *recipe, int64_t hidden,
                                   int64_t intermediate_size, uint64_t *state,
                                   moekit_matrix matrices[3], moekit_error *error) {
    struct recipe down = *recipe;
    if (recipe->down) MK_TRY(find_recipe(recipe->down, &down, error));
    MK_TRY(random_matrix(recipe, intermediate_size, hidden, state, &matrices[0], error));
    MK_TRY(random_matrix(recipe, intermediate_size, hidden, state, &matrices[1], error));
    return random_matrix(&down, hidden, intermediate_size, state, &matrices[2], error);
}

/* All of a layer's norms have the experts' width, so one gain serves them. */
static moekit_status add_norms(const struct preset *preset, uint64_t *state,
                               struct preset_weights *weights, moekit_error *error) {
    if (!preset->input_norms && !preset->latent_size) return MOEKIT_OK;
    weights->norm = (moekit_norm){
        .size = sizeof weights->norm, .gain = &weights->gain, .epsilon = 1e-6F, .gain_offset = 1};
    if (preset->input_norms) weights->spec.router_norm = weights->spec.input_norm = &weights->norm;
    if (preset->latent_size) weights->spec.sum_norm = &weights->norm;
    return random_matrix(&floats, 1, expert_hidden(preset), state, &weights->gain, error);
}

static moekit_status add_latent_projections(const struct preset *preset,
                                            const struct recipe *recipe, uint64_t *state,
                                            struct preset_weights *weights, moekit_error *error) {
    int64_t latent = preset->latent_size;
    if (!latent) return MOEKIT_OK;
    weights->spec.latent_in = &weights->latent_in;
    weights->spec.latent_out = &weights->latent_out;
    MK_TRY(random_matrix(recipe, latent, preset->hidden, state, &weights->latent_in, error));
    return random_matrix(recipe, preset->hidden, latent, state, &weights->latent_out, error);
}

moekit_status make_preset_weights(const struct preset *preset, const struct recipe *recipe,
                                  struct preset_weights *weights, moekit_error *error) {
    int64_t experts = preset->experts;
    uint64_t state = 1;
    *weights = (struct preset_weights){.experts = calloc(3 * experts, sizeof *weights->experts)};
    if (!weights->experts) return mk_fail_memory(error, "the list of experts");
    for (int i = 0; i < PRESET_VARIANTS; i++)
        MK_TRY(random_expert(recipe, expert_hidden(preset), preset->intermediate_size, &state,
                             weights->variants[i], error));
    for (int64_t i = 0; i < 3 * experts; i++)
        weights->experts[i] = weights->variants[i % experts % PRESET_VARIANTS][i / experts];
    MK_TRY(random_matrix(&floats, experts, preset->hidden, &state, &weights->router, error));

    weights->routing = (moekit_routing){.size = sizeof weights->routing,
                                        .experts = experts,
                                        .top_k = preset->top_k,
                                        .score = preset->score,
                                        .renormalize = true};
    weights->spec = (moekit_layer_spec){.size = sizeof weights->spec,
                                        .routing = &weights->routing,
                                        .router = &weights->router,
                                        .gate = weights->experts,
                                        .up = weights->experts + experts,
                                        .down = weights->experts + 2 * experts,
                                        .limit = preset->limit,
                                        .shared_limit = preset->limit,
                                        .activation = preset->activation,
                                        .gate_cap = preset->gate_cap,
                                        .up_cap = preset->up_cap};
    struct recipe dense = *recipe;
    if (preset->dense_format) MK_TRY(find_recipe(preset->dense_format, &dense, error));
    MK_TRY(add_norms(preset, &state, weights, error));
    MK_TRY(add_latent_projections(preset, &dense, &state, weights, error));
    if (!preset->shared_intermediate_size) return MOEKIT_OK;
    MK_TRY(random_expert(&dense, preset->hidden, preset->shared_intermediate_size, &state,
                         weights->shared, error));
    weights->spec.shared_gate = &weights->shared[0];
    weights->spec.shared_up = &weights->shared[1];
    weights->spec.shared_down = &weights->shared[2];
    if (!preset->shared_router) return MOEKIT_OK;
    weights->spec.shared_router = &weights->shared_router;
    return random_matrix(&floats, 1, preset->hidden, &state, &weights->shared_router, error);
}

void free_preset_weights(struct preset_weights *weights) {
    for (int p = 0; p < 3; p++) {
        free_random_matrix(&weights->shared[p]);
        for (int i = 0; i < PRESET_VARIANTS; i++) free_random_matrix(&weights->variants[i][p]);
    }
    free_random_matrix(&weights->router);
    free_random_matrix(&weights->shared_router);
    free_random_matrix(&weights->latent_in);
    free_random_matrix(&weights->latent_out);
    free_random_matrix(&weights->gain);
    free(weights->experts);
}
