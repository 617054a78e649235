/* The CUDA back end's kernels against the reference, with each tiling forced in turn. */
#include "device_support.h"
#include "gpu/cuda/layouts.h"

/* With everything that is rounded to bf16: x, weights, scales and results. A whole output is off by
 * 0.3 to 0.7%. Single tokens scatter around that, up to 0.9% even where the weights are exact. */
static const double whole_tolerance = 0.01, tolerance = 0.015;

static const struct mk_cuda_tiling tilings[] = {
    {MK_CUDA_GEMV, .gate_up_warps = 2, .down_parts = 2, .prefetch_percent = 25},
    {MK_CUDA_MMA, .tile_tokens = 24, .stages = 3},
    {MK_CUDA_MMA, .tile_tokens = 96, .stages = 2},
    {MK_CUDA_WGMMA, .tile_tokens = 144, .stages = 3},
};

/* Declares `tiling`. wgmma is last, and not every card has it. */
#define FOR_EACH_TILING()                                                                          \
    for (const struct mk_cuda_tiling *tiling = tilings;                                            \
         tiling < tilings + MK_COUNT(tilings) && device->cuda.usable[tiling->form]; tiling++)

static int64_t tokens_of(enum mk_cuda_form form) {
    moekit_device_info info = counters();
    return (int64_t[]){info.mma_gemv_tokens, info.mma_gemm_tokens, info.wgmma_tokens}[form];
}

/* With the layer's own routing if `ids` is NULL. The counters must show that this form ran. */
static float *run(const moekit_layer *layer, const struct mk_cuda_tiling *tiling, const float *x,
                  int64_t tokens, const int32_t *ids, const float *weights) {
    float *y = TAKE(float, tokens * layer->info.hidden);
    int64_t before = tiling ? tokens_of(tiling->form) : 0;
    device->cuda.forced = tiling;
    moekit_status status = ids ? moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x, tokens,
                                                ids, weights, layer->info.top_k, y, &failure)
                               : moekit_forward(layer, workspace, x, NULL, tokens, y, &failure);
    device->cuda.forced = NULL;
    OK(status);
    if (tiling) assert_int_equal(tokens_of(tiling->form) - before, tokens);
    return y;
}

static void check_tilings(const char *what, const moekit_layer_spec *spec, int64_t tokens) {
    int64_t hidden = spec->up->columns;
    const moekit_layer *layer = layer_of(spec, on_device(MOEKIT_PRECISION_FAST));
    float *x = random_floats(tokens * hidden, 1);
    float *want = forward(reference_of(spec, MOEKIT_QUANTIZE_NONE), x, tokens);
    FOR_EACH_TILING() {
        int64_t count = tiling->form == MK_CUDA_GEMV ? 2 : tokens;
        float *y = run(layer, tiling, x, count, NULL, NULL);
        check_rows(what, y, want, count, hidden, tolerance);
        check_rows(what, y, want, 1, count * hidden, whole_tolerance);
    }
}

/* The recipes that the command knows leave these layouts and groups out. */
static const struct recipe more_recipes[] = {
    {"int2", MOEKIT_UINT2, MOEKIT_F16, 1, 64, .offsets = MINIMUMS},
    {"int3", MOEKIT_UINT3, MOEKIT_F16, 1, 128, .offsets = NO_OFFSETS},
    {"int6", MOEKIT_UINT6, MOEKIT_F32, 1, 96, .offsets = MINIMUMS},
    {"fp8-e8m0", MOEKIT_FP8_E4M3, MOEKIT_E8M0, 1, 32, .offsets = NO_OFFSETS},
};

static void release_weights(void *weights) { free_preset_weights(weights); }

static const moekit_layer_spec *spec_of(const struct recipe *recipe, int64_t hidden,
                                        int64_t intermediate_size) {
    struct preset preset = {
        .hidden = hidden, .intermediate_size = intermediate_size, .experts = 2, .top_k = 1};
    struct preset_weights *weights = at_end(TAKE(struct preset_weights, 1), release_weights);
    OK(make_preset_weights(&preset, recipe, weights, &failure));
    return &weights->spec;
}

/* Only codes that index a table, and groups whose columns are scattered, have no layout. */
static bool has_no_layout(const struct recipe *recipe) {
    return recipe->scattered || recipe->weights == MOEKIT_NF4 ||
           (!strncmp(recipe->name, "IQ", 2) && recipe->weights != MOEKIT_IQ3_S &&
            recipe->weights != MOEKIT_IQ1_S && recipe->weights != MOEKIT_IQ5_KS);
}

static bool any_recipe_at(int index, struct recipe *recipe) {
    if (index >= MK_COUNT(more_recipes))
        return recipe_at(index - (int)MK_COUNT(more_recipes), recipe);
    *recipe = more_recipes[index];
    return true;
}

static void every_layout_is_within_one_percent(void **state) {
    bool seen[MK_CUDA_LAYOUT_COUNT] = {0};
    struct recipe recipe;
    for (int i = 0; any_recipe_at(i, &recipe); i++) {
        const moekit_layer_spec *spec = spec_of(&recipe, 512, 256);
        struct mk_cuda_experts plan;
        bool planned = mk_cuda_plan_experts(reference_of(spec, 0), MK_ROUTED, &plan);
        assert_int_equal(planned, !has_no_layout(&recipe));
        if (!planned || (seen[plan.up.layout] && !thorough)) continue;
        seen[plan.up.layout] = true;
        check_tilings(recipe.name, spec, 11);
    }
    for (int layout = 0; layout < MK_CUDA_LAYOUT_COUNT; layout++) assert_true(seen[layout]);
}

/* The codebook types, TQ1_0 and Q1_0 have grown already in the CPU's layout, from which these are
 * made. Q2_0 grows by a ninth, for the offset that each of its small groups gets. */
static bool is_known_to_grow(const struct recipe *recipe) {
    return !strncmp(recipe->name, "IQ", 2) || recipe->weights == MOEKIT_TQ1_0 ||
           recipe->weights == MOEKIT_Q1_0 || recipe->weights == MOEKIT_Q2_0;
}

static void layouts_are_at_most_a_tenth_larger_than_files(void **state) {
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        if (has_no_layout(&recipe) || is_known_to_grow(&recipe)) continue;
        const moekit_layer *layer = reference_of(spec_of(&recipe, 768, 768), 0);
        struct mk_cuda_experts plan;
        assert_true(mk_cuda_plan_experts(layer, MK_ROUTED, &plan));
        int64_t stored = 0;
        for (int p = 0; p < MK_PROJECTIONS; p++)
            stored += mk_source_bytes(&mk_expert_weights(layer, 0, p)->source);
        int64_t packed = plan.up.expert_bytes + plan.down.expert_bytes;
        if (10 * packed > 11 * stored)
            STOP("%s grows from %" PRId64 " to %" PRId64, recipe.name, stored, packed);
    }
}

static moekit_matrix with_bias(moekit_matrix matrix) {
    static const float factor = 0.75F;
    matrix.bias.data = random_floats(matrix.rows, 0.3F);
    matrix.factor.data = &factor;
    return matrix;
}

/* No size is a multiple of anything, and the shared expert has a format and a size of its own. */
static void every_activation_bias_and_shared_expert(void **state) {
    struct preset preset = odd;
    preset.hidden = 270;
    moekit_layer_spec spec = weights_of(&preset, "int4-g32")->spec;
    const moekit_layer_spec *other = &weights_of(&preset, "fp8-block")->spec;
    moekit_matrix *up = TAKE(moekit_matrix, preset.experts);
    moekit_matrix *down = TAKE(moekit_matrix, preset.experts);
    for (int e = 0; e < preset.experts; e++) {
        up[e] = e % 2 ? spec.up[e] : with_bias(spec.up[e]);
        down[e] = with_bias(spec.down[e]);
    }
    moekit_matrix router = with_bias(*spec.router);
    spec.router = &router;
    spec.up = up;
    spec.down = down;
    spec.shared_gate = other->shared_gate;
    spec.shared_up = other->shared_up;
    spec.shared_limit = 0.5F;
    check_tilings("swiglu", &spec, 19);
    spec.activation = MOEKIT_GPT_OSS_GLU;
    check_tilings("gpt-oss", &spec, 19);
    spec.activation = MOEKIT_RELU_SQUARED;
    spec.gate = spec.shared_gate = NULL;
    check_tilings("squared ReLU", &spec, 19);
}

/* A token's bits must not depend on its place in a tile, which atomics decide. */
static void every_count_of_tokens_in_every_form(void **state) {
    enum { MOST = 300, HIDDEN = 128 };
    struct preset preset = {.hidden = HIDDEN, .intermediate_size = 100, .experts = 3, .top_k = 2};
    const moekit_layer_spec *spec = &weights_of(&preset, "BF16")->spec;
    const moekit_layer *layer = layer_of(spec, on_device(MOEKIT_PRECISION_FAST));
    float *x = random_floats(MOST * HIDDEN, 1);
    float *want = forward(reference_of(spec, MOEKIT_QUANTIZE_NONE), x, MOST);
    FOR_EACH_TILING() {
        int64_t most = tiling->form == MK_CUDA_GEMV ? MK_CUDA_MAX_GEMV_TOKENS : MOST;
        for (int64_t tokens = most; tokens >= 0;
             tokens -= thorough || tokens < 3 ? 1 : mk_min(23, tokens / 2 + 1)) {
            float *y = run(layer, tiling, x, tokens, NULL, NULL);
            check_rows("a count", y, want, tokens, HIDDEN, tolerance);
            if (tokens % 4 == 0)
                assert_memory_equal(y, run(layer, tiling, x, tokens, NULL, NULL),
                                    tokens * HIDDEN * 4);
        }
    }
}

/* From every slot naming one expert, over a few busy ones, to no slot naming any. */
static void skewed_routings_in_every_form(void **state) {
    enum { TOKENS = 110, TOP_K = 3, HIDDEN = 200, EXPERTS = 140 };
    struct preset preset = {
        .hidden = HIDDEN, .intermediate_size = 120, .experts = EXPERTS, .top_k = TOP_K};
    const moekit_layer_spec *spec = &weights_of(&preset, "BF16")->spec;
    const moekit_layer *layer = layer_of(spec, on_device(MOEKIT_PRECISION_FAST));
    const moekit_layer *reference = reference_of(spec, MOEKIT_QUANTIZE_NONE);
    float *x = random_floats(TOKENS * HIDDEN, 1);
    float weights[TOKENS * TOP_K];
    int32_t ids[TOKENS * TOP_K];
    for (int skew = 0; skew < 3; skew++) {
        for (int i = 0; i < TOKENS * TOP_K; i++) {
            int32_t rare = (int32_t)(EXPERTS / (1 + mk_random_bits(&seed) % EXPERTS)) - 1;
            ids[i] = skew == 0 ? EXPERTS - 1 : skew == 1 ? rare : -1;
            weights[i] = 0.1F * (float)(1 + i % 7);
        }
        float *want = run(reference, NULL, x, TOKENS, ids, weights);
        FOR_EACH_TILING() {
            int64_t tokens = tiling->form == MK_CUDA_GEMV ? 5 : TOKENS;
            check_rows("skewed", run(layer, tiling, x, tokens, ids, weights), want, tokens, HIDDEN,
                       tolerance);
        }
    }
}

static void the_large_router_tile_routes_alike(void **state) {
    enum { EXPERTS = 130, TOP_K = 4, HIDDEN = 328 };
    int64_t tokens = 32 * mk_ceil_div(device->properties.multiprocessors, 3) + 5;
    struct preset preset = {
        .hidden = HIDDEN, .intermediate_size = 1, .experts = EXPERTS, .top_k = TOP_K};
    const moekit_layer_spec *spec = &weights_of(&preset, "BF16")->spec;
    const moekit_layer *layers[] = {reference_of(spec, 0),
                                    layer_of(spec, on_device(MOEKIT_PRECISION_FAST))};
    float *x = random_floats(tokens * HIDDEN, 1);
    float *weights[2];
    for (int i = 0; i < 2; i++) {
        weights[i] = TAKE(float, tokens *TOP_K);
        OK(moekit_route(layers[i], workspace, x, NULL, tokens, TAKE(int32_t, tokens * TOP_K),
                        weights[i], &failure));
    }
    check_rows("routing weights", weights[1], weights[0], tokens, TOP_K, 1e-5);
}

static void offsets_pass_two_gibibytes(void **state) {
    enum { HIDDEN = 2048, EXPERTS = 131, TOKENS = 2 };
    if (!thorough) skip(); /* packing alone takes the emulator minutes */
    struct preset preset = {
        .hidden = HIDDEN, .intermediate_size = 2048, .experts = EXPERTS, .top_k = 1};
    const moekit_layer_spec *spec = &weights_of(&preset, "BF16")->spec;
    moekit_options options = on_device(MOEKIT_PRECISION_FAST);
    options.threads = 0;
    const moekit_layer *layer = layer_of(spec, options);
    assert_true((EXPERTS - 2) * layer->offloaded->cuda.kinds[MK_ROUTED].up.expert_bytes >
                INT32_MAX);
    static const int32_t ids[] = {EXPERTS - 1, EXPERTS - 2};
    static const float weights[] = {1, 1};
    float *x = random_floats(TOKENS * HIDDEN, 1);
    float *want = run(reference_of(spec, 0), NULL, x, TOKENS, ids, weights);
    FOR_EACH_TILING() {
        check_rows("far", run(layer, tiling, x, TOKENS, ids, weights), want, TOKENS, HIDDEN,
                   tolerance);
    }
}

int run_cuda_kernel_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_layout_is_within_one_percent),
        TEST(layouts_are_at_most_a_tenth_larger_than_files),
        TEST(every_activation_bias_and_shared_expert),
        TEST(every_count_of_tokens_in_every_form),
        TEST(skewed_routings_in_every_form),
        TEST(the_large_router_tile_routes_alike),
        TEST(offsets_pass_two_gibibytes),
    };
    if (!device->cuda.usable[MK_CUDA_MMA]) return 0;
    return cmocka_run_group_tests_name("cuda", tests, NULL, NULL);
}
