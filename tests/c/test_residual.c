/* The residual streams' steps. Their values are checked against NumPy in the Python tests. */
#include "residual/residual.h"
#include "support.h"

enum { STREAMS = 3, RANK = 20, TOKENS = 61, TOP_K = 2 };

static moekit_residual_spec spec_of(moekit_residual_kind kind, int64_t hidden, const char *format) {
    int64_t width = STREAMS * hidden;
    int64_t mixes = (int64_t)STREAMS * (STREAMS + 2);
    moekit_residual_spec spec = {sizeof spec, STREAMS, kind, .epsilon = 1e-6F};
    if (kind == MOEKIT_RESIDUAL_GATED) {
        spec.norm = matrix_of("F32", 1, width);
        spec.norm_less_one = true;
        spec.down = matrix_of(format, RANK, width);
        spec.up = matrix_of(format, width, RANK);
        spec.inject = matrix_of("BF16", STREAMS, width);
    } else {
        spec.norm = matrix_of("F32", 1, hidden);
        spec.mix = matrix_of(format, mixes, width);
        spec.mix_base = matrix_of("F32", 1, mixes);
        spec.mix_scale = matrix_of("F32", 1, 3);
        spec.iterations = 20;
    }
    return spec;
}

struct reading {
    float *x, *gates;
};

static struct reading read_streams(const moekit_residual *residual, const float *streams,
                                   const float *carried, int64_t tokens) {
    struct reading r = {TAKE(float, tokens * residual->info.hidden),
                        TAKE(float, tokens * residual->info.gates)};
    OK(moekit_residual_read(residual, workspace, streams, carried, tokens, r.x, r.gates, &failure));
    return r;
}

static void check_same(const moekit_residual *residual, struct reading a, struct reading b,
                       int64_t tokens) {
    assert_memory_equal(a.x, b.x, tokens * residual->info.hidden * sizeof(float));
    assert_memory_equal(a.gates, b.gates, tokens * residual->info.gates * sizeof(float));
}

static void check_fused_read(int64_t hidden, const char *format, const char *isa) {
    moekit_residual_spec spec = spec_of(MOEKIT_RESIDUAL_GATED, hidden, format);
    float *streams = random_floats(hidden * TOKENS * STREAMS, 2);
    moekit_residual *fused = residual_of(&spec, options_with(MOEKIT_PRECISION_FAST, 3, isa));
    moekit_residual *stepwise = residual_of(&spec, options_with(MOEKIT_PRECISION_FAST, 1, isa));
    moekit_residual *reference =
        residual_of(&spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
    stepwise->rule = &mk_gated_stepwise_rule;
    struct reading got = read_streams(fused, streams, NULL, TOKENS);
    check_same(fused, got, read_streams(stepwise, streams, NULL, TOKENS), TOKENS);
    check_same(fused, got, read_streams(fused, streams, NULL, 1), 1);
    struct reading want = read_streams(reference, streams, NULL, TOKENS);
    check_rows("x", got.x, want.x, TOKENS, hidden, 1e-5);
    check_rows("gates", got.gates, want.gates, TOKENS, STREAMS, 1e-5);

    float *normed = TAKE(float, hidden *TOKENS *STREAMS);
    OK(moekit_residual_norm(fused, streams, fused->vectors[MK_RESIDUAL_NORM], TOKENS, normed,
                            &failure));
    memset(streams, 0, hidden * TOKENS * STREAMS * sizeof(float));
    check_same(fused, got, read_streams(fused, streams, normed, TOKENS), TOKENS);
}

static void the_fused_read_has_the_bits_of_its_steps(void **state) {
    for (int isa = 0; moekit_isa_name(isa); isa++) {
        check_fused_read(64, "BF16", moekit_isa_name(isa));
        check_fused_read(53, "gptq-act-order", moekit_isa_name(isa));
        check_fused_read(5, "F16", moekit_isa_name(isa));
    }
}

static void the_one_pass_combine_has_the_bits_of_its_steps(void **state) {
    const int64_t hidden = 150;
    const int64_t values = hidden * TOKENS * STREAMS;
    for (moekit_residual_kind kind = 0; kind <= MOEKIT_RESIDUAL_SINKHORN; kind++) {
        moekit_residual_spec spec = spec_of(kind, hidden, "F32");
        moekit_residual *residual =
            residual_of(&spec, options_with(MOEKIT_PRECISION_FAST, 3, NULL));
        float *streams = random_floats(values, 1);
        float *gates = read_streams(residual, streams, NULL, TOKENS).gates;
        int64_t positions[TOKENS * TOP_K];
        for (int i = 0; i < MK_COUNT(positions); i++)
            positions[i] = (int64_t)(mk_random_bits(&seed) % 41) - 1;
        moekit_expert_outputs outputs = {sizeof outputs,
                                         random_floats(40 * hidden, 1),
                                         40,
                                         TOP_K,
                                         positions,
                                         random_floats(MK_COUNT(positions), 1),
                                         random_floats(TOKENS * hidden, 1),
                                         random_floats(TOKENS, 1)};
        float *next_weight = random_floats(STREAMS * hidden, 1);

        float *y = TAKE(float, hidden *TOKENS);
        float *want = memcpy(TAKE(float, values), streams, values * sizeof(float));
        float *want_normed = TAKE(float, values);
        OK(moekit_combine(outputs.rows, 40, hidden, positions, outputs.weights, TOKENS, TOP_K, y,
                          &failure));
        for (int64_t i = 0; i < TOKENS * hidden; i++)
            y[i] += outputs.shared_weights[i / hidden] * outputs.shared[i];
        OK(moekit_residual_write(residual, y, gates, TOKENS, want, &failure));
        OK(moekit_residual_norm(residual, want, next_weight, TOKENS, want_normed, &failure));

        float *normed = TAKE(float, values);
        assert_memory_not_equal(streams, want, values * sizeof(float));
        OK(moekit_residual_combine(residual, workspace, &outputs, gates, TOKENS, streams,
                                   next_weight, normed, &failure));
        assert_memory_equal(streams, want, values * sizeof(float));
        assert_memory_equal(normed, want_normed, values * sizeof(float));
        positions[7] = 40;
        REFUSED(moekit_residual_combine(residual, workspace, &outputs, gates, TOKENS, streams, NULL,
                                        NULL, &failure),
                "position");
    }
}

static void forward_is_read_layer_write_across_chunks(void **state) {
    enum { MANY = 2100 };
    const struct preset preset = {.hidden = 16, .intermediate_size = 8, .experts = 4, .top_k = 2};
    const moekit_layer *layer =
        layer_of(&weights_of(&preset, "F32")->spec, moekit_default_options());
    for (moekit_residual_kind kind = 0; kind <= MOEKIT_RESIDUAL_SINKHORN; kind++) {
        moekit_residual_spec spec = spec_of(kind, preset.hidden, "F32");
        moekit_residual *residual = residual_of(&spec, moekit_default_options());
        int64_t values = preset.hidden * MANY * STREAMS;
        float *streams = random_floats(values, 1);
        float *want = memcpy(TAKE(float, values), streams, values * sizeof(float));
        struct reading r = read_streams(residual, want, NULL, MANY);
        OK(moekit_forward(layer, workspace, r.x, NULL, MANY, r.x, &failure));
        OK(moekit_residual_write(residual, r.x, r.gates, MANY, want, &failure));
        OK(moekit_residual_forward(residual, layer, workspace, streams, NULL, MANY, &failure));
        assert_memory_equal(streams, want, values * sizeof(float));
    }
}

static void pre_can_come_from_the_sublayer_before(void **state) {
    moekit_residual_spec spec = spec_of(MOEKIT_RESIDUAL_SINKHORN, 2, "F32");
    moekit_matrix norm = moekit_dense_matrix(MOEKIT_F32, 1, 2, (float[]){1, 2});
    spec.norm = &norm;
    spec.needs_pre = true;
    moekit_residual *residual = residual_of(&spec, moekit_default_options());
    float streams[] = {1, 5, 9, 9, 3, 1};
    struct reading r = read_streams(residual, streams, (float[]){1, 0, 2}, 1);
    check_rows("x", r.x, (float[]){1, 2}, 1, 2, 1e-6);
    REFUSED(moekit_residual_read(residual, workspace, streams, NULL, 1, r.x, r.gates, &failure),
            "sublayer before");
}

static void a_residual_that_does_not_fit_is_refused(void **state) {
    moekit_residual *residual = NULL;
    moekit_residual_spec spec = spec_of(MOEKIT_RESIDUAL_GATED, 8, "F32");
    spec.up = spec.down;
    REFUSED(moekit_residual_create(&spec, NULL, &residual, &failure), "up: its shape is [20, 24]");
    spec.streams = MOEKIT_MAX_STREAMS + 1;
    REFUSED(moekit_residual_create(&spec, NULL, &residual, &failure), "streams");
    spec = spec_of(MOEKIT_RESIDUAL_SINKHORN, 8, "F32");
    spec.down = spec.mix;
    REFUSED(moekit_residual_create(&spec, NULL, &residual, &failure), "down: this kind has none");
    spec.epsilon = -1;
    REFUSED(moekit_residual_create(&spec, NULL, &residual, &failure), "epsilon");
    assert_null(residual);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_fused_read_has_the_bits_of_its_steps),
        TEST(the_one_pass_combine_has_the_bits_of_its_steps),
        TEST(forward_is_read_layer_write_across_chunks),
        TEST(pre_can_come_from_the_sublayer_before),
        TEST(a_residual_that_does_not_fit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
