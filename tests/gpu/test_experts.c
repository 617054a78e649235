/* The experts' kernels, in both forms, against the reference. */
#include "device_support.h"
#include "layer/layer.h"
#include "variants.h"

enum { FEW = 2, MANY = 35 };

/* Also shows which kernels ran, and that the host never packed an expert for itself. */
static float *forward_in_form(const moekit_layer *layer, const float *x, int64_t tokens, bool few) {
    moekit_device_info before = counters();
    float *y = forward(layer, x, tokens);
    moekit_device_info after = counters();
    assert_int_equal(after.gemv_tokens - before.gemv_tokens, few ? tokens : 0);
    assert_int_equal(after.gemm_tokens - before.gemm_tokens, few ? 0 : tokens);
    for (int64_t i = 0; i < mk_expert_matrices(layer); i++)
        assert_false(layer->store.weights[i].loaded);
    return y;
}

static void check_both_forms(const char *what, const moekit_layer_spec *spec,
                             moekit_quantize quantize) {
    int64_t hidden = spec->up->columns;
    float *x = random_floats(MANY * hidden, 1);
    float *want = forward(reference_of(spec, quantize), x, MANY);
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_F32; precision++) {
        moekit_options options = on_device(precision);
        options.quantize = quantize;
        const moekit_layer *layer = layer_of(spec, options);
        check_rows(what, forward_in_form(layer, x, FEW, true), want, FEW, hidden,
                   tolerances[precision]);
        check_rows(what, forward_in_form(layer, x, MANY, false), want, MANY, hidden,
                   tolerances[precision]);
    }
}

static void every_format_matches_the_reference(void **state) {
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        if (recipe.weights == MOEKIT_NF4) continue; /* test_device_command.py has its refusal */
        struct preset preset = {.hidden = 270, .intermediate_size = 75, .experts = 2, .top_k = 1};
        while (moekit_row_bytes(recipe.weights, preset.hidden) < 0 && recipe.weights != MOEKIT_AWQ4)
            preset.hidden++;
        while (moekit_row_bytes(recipe.weights, preset.intermediate_size) < 0 &&
               recipe.weights != MOEKIT_AWQ4)
            preset.intermediate_size++;
        check_both_forms(recipe.name, &weights_of(&preset, recipe.name)->spec,
                         MOEKIT_QUANTIZE_NONE);
    }
}

static void formats_mix_freely(void **state) {
    const moekit_layer_spec *spec = &mixed_weights()->spec;
    for (moekit_quantize quantize = 0; quantize <= MOEKIT_QUANTIZE_INT4; quantize++)
        check_both_forms("mixed", spec, quantize);
}

static void every_activation_matches_the_reference(void **state) {
    moekit_layer_spec spec = weights_of(&odd, "int8-row")->spec;
    spec.shared_limit = 0.5F;
    check_both_forms("swiglu", &spec, MOEKIT_QUANTIZE_NONE);
    spec.activation = MOEKIT_GPT_OSS_GLU;
    check_both_forms("gpt-oss", &spec, MOEKIT_QUANTIZE_NONE);
    spec.activation = MOEKIT_RELU_SQUARED;
    spec.gate = spec.shared_gate = NULL;
    check_both_forms("squared ReLU", &spec, MOEKIT_QUANTIZE_NONE);
}

/* In one of the two precisions, a budget leaves some experts to the CPU. */
static void optional_parts_match_the_reference(void **state) {
    const struct variant_sizes sizes = {70, 45, 37};
    struct variant v;
    for (int i = 0; variant_at(i, "int8-row", sizes, &v); i++) {
        float *x = random_floats(MANY * sizes.hidden, 1);
        float *want = forward(reference_of(v.spec, MOEKIT_QUANTIZE_NONE), x, MANY);
        for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_F32; precision++) {
            moekit_options options = on_device(precision);
            if ((i + precision) % 2) options.device_memory = 40000;
            const moekit_layer *layer = layer_of(v.spec, options);
            for (int64_t tokens = FEW; tokens <= MANY; tokens += MANY - FEW) {
                moekit_device_info before = counters();
                check_rows(v.name, forward(layer, x, tokens), want, tokens, sizes.hidden,
                           tolerances[precision]);
                moekit_device_info after = counters();
                assert_int_equal(after.gemv_tokens + after.gemm_tokens,
                                 before.gemv_tokens + before.gemm_tokens + tokens);
            }
        }
    }
}

static void each_kind_of_expert_runs_alone_between_its_own_steps(void **state) {
    const struct variant_sizes sizes = {70, 45, 37};
    static const int32_t ids[] = {5, -1, 0, 4, 4, 2};
    struct variant v;
    for (int i = 0; variant_at(i, "F16", sizes, &v); i++) {
        const moekit_layer *layers[] = {reference_of(v.spec, MOEKIT_QUANTIZE_NONE),
                                        layer_of(v.spec, on_device(MOEKIT_PRECISION_F32))};
        if (!layers[0]->wrapped || v.spec->final_norm) continue;
        float *x = random_floats(FEW * sizes.hidden, 1);
        float *weights = random_floats(MK_COUNT(ids), 1);
        for (int part = MOEKIT_ROUTED_EXPERTS; part <= MOEKIT_SHARED_EXPERT; part++) {
            float *y[2];
            for (int side = 0; side < 2; side++)
                OK(moekit_experts(layers[side], workspace, part, x, FEW, ids, weights, 3,
                                  y[side] = random_floats(FEW * sizes.hidden, 1), &failure));
            check_rows(v.name, y[1], y[0], FEW, sizes.hidden, tolerances[MOEKIT_PRECISION_F32]);
        }
    }
}

/* Every warp goes round its loop more than once, in each of the three products. */
static void long_rows_match_the_reference(void **state) {
    struct preset wide = {.hidden = 2336, .intermediate_size = 32, .experts = 2, .top_k = 1};
    struct preset deep = {.hidden = 32, .intermediate_size = 1312, .experts = 10, .top_k = 9};
    check_both_forms("wide", &weights_of(&wide, "MXFP4")->spec, MOEKIT_QUANTIZE_NONE);
    check_both_forms("deep", &weights_of(&deep, "Q5_0")->spec, MOEKIT_QUANTIZE_NONE);
}

static void check_counts(const struct preset *preset, const int *counts, int64_t count) {
    const moekit_layer_spec *spec = &weights_of(preset, "int4-g32")->spec;
    int64_t most = counts[count - 1];
    float *x = random_floats(most * preset->hidden, 1);
    float *want = forward(reference_of(spec, MOEKIT_QUANTIZE_NONE), x, most);
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_F32; precision++) {
        const moekit_layer *layer = layer_of(spec, on_device(precision));
        for (int64_t i = 0; i < count; i++) {
            int64_t at = (most - counts[i]) * preset->hidden;
            float *y = forward(layer, x + at, counts[i]);
            check_rows("a count", y, want + at, counts[i], preset->hidden, tolerances[precision]);
            if (counts[i] % 3 == 0)
                assert_memory_equal(y, forward(layer, x + at, counts[i]),
                                    counts[i] * preset->hidden * 4);
        }
    }
}

static void every_count_of_tokens_matches_and_repeats(void **state) {
    static const int counts[] = {0,  1,  2,  3,   7,   8,   9,   16,  31,  32, 33,
                                 63, 64, 65, 127, 128, 129, 255, 256, 257, 600};
    check_counts(&odd, counts, MK_COUNT(counts));
    static const int sparse[] = {9, 32, 33};
    check_counts(&(struct preset){.hidden = 48, .intermediate_size = 40, .experts = 70, .top_k = 2},
                 sparse, MK_COUNT(sparse));
    static const int two_chunks[] = {4099};
    check_counts(&(struct preset){.hidden = 48, .intermediate_size = 40, .experts = 2, .top_k = 1},
                 two_chunks, 1);
}

static void a_token_that_is_not_finite_stays_alone(void **state) {
    const moekit_layer *layer =
        layer_of(&weights_of(&odd, "int4-g32")->spec, on_device(MOEKIT_PRECISION_FAST));
    for (int64_t tokens = 3; tokens <= MANY; tokens += MANY - 3) {
        float *x = random_floats(tokens * odd.hidden, 1);
        float *clean = forward(layer, x, tokens);
        x[5] = INFINITY;
        x[odd.hidden + 69] = NAN;
        float *y = forward(layer, x, tokens);
        for (int64_t i = 0; i < 2 * odd.hidden; i++) assert_true(isnan(y[i]));
        assert_memory_equal(y + 2 * odd.hidden, clean + 2 * odd.hidden,
                            (tokens - 2) * odd.hidden * 4);
    }
}

static void routing_of_ones_own_may_repeat_and_skip(void **state) {
    enum { SLOTS = 5 };
    const moekit_layer_spec *spec = &weights_of(&odd, "F16")->spec;
    const moekit_layer *layers[] = {reference_of(spec, MOEKIT_QUANTIZE_NONE),
                                    layer_of(spec, on_device(MOEKIT_PRECISION_F32))};
    float *x = random_floats(MANY * odd.hidden, 1);
    float *weights = random_floats((int64_t)MANY * SLOTS, 1);
    int32_t ids[MANY * SLOTS];
    for (int i = 0; i < MANY * SLOTS; i++)
        ids[i] = i % SLOTS ? (int32_t)(mk_random_bits(&seed) % 7) - 1 : 2;
    for (int64_t tokens = FEW; tokens <= MANY; tokens += MANY - FEW)
        for (moekit_experts_part part = 0; part <= MOEKIT_SHARED_EXPERT; part++) {
            float *y[2];
            for (int i = 0; i < 2; i++) {
                y[i] = TAKE(float, tokens *odd.hidden);
                OK(moekit_experts(layers[i], workspace, part, x, tokens, ids, weights, SLOTS, y[i],
                                  &failure));
            }
            check_rows("a part", y[1], y[0], tokens, odd.hidden, tolerances[MOEKIT_PRECISION_F32]);
        }
    OK(moekit_experts(layers[1], workspace, MOEKIT_ROUTED_EXPERTS, x, MANY, NULL, NULL, 0, x,
                      &failure));
    assert_memory_equal(x, TAKE(float, MANY *odd.hidden), MANY * odd.hidden * 4);
}

int run_expert_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_format_matches_the_reference),
        TEST(formats_mix_freely),
        TEST(every_activation_matches_the_reference),
        TEST(optional_parts_match_the_reference),
        TEST(each_kind_of_expert_runs_alone_between_its_own_steps),
        TEST(long_rows_match_the_reference),
        TEST(every_count_of_tokens_matches_and_repeats),
        TEST(a_token_that_is_not_finite_stays_alone),
        TEST(routing_of_ones_own_may_repeat_and_skip),
    };
    return cmocka_run_group_tests_name("products", tests, NULL, NULL);
}
