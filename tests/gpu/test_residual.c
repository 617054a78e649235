/* Both residuals on the device, against the reference's separate steps. */
#include "device_support.h"

enum { STREAMS = 3, RANK = 20, MOST_GATES = STREAMS * (STREAMS + 2) };

static float *copy_of(const float *values, int64_t count) {
    return memcpy(TAKE(float, count), values, count * sizeof *values);
}

static void check_residual(const moekit_residual_spec *spec, int64_t carried_width, int64_t tokens,
                           int64_t budget) {
    double tolerance = tolerances[MOEKIT_PRECISION_F32];
    int64_t hidden = odd.hidden;
    int64_t width = STREAMS * hidden;
    int64_t gate_count = spec->kind == MOEKIT_RESIDUAL_GATED ? STREAMS : MOST_GATES;
    const moekit_layer_spec *layer_spec = &weights_of(&odd, "BF16")->spec;
    moekit_options options = on_device(MOEKIT_PRECISION_F32);
    options.device_memory = budget;
    const moekit_layer *layer = layer_of(layer_spec, options);
    const moekit_residual *residuals[] = {
        residual_of(spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL)),
        residual_of(spec, options)};
    float *streams = random_floats(tokens * width, 2);
    float *carried = carried_width ? random_floats(tokens * carried_width, 1) : NULL;
    float *x[2];
    float *gates[2];
    int64_t launches = counters().launches;
    for (int i = 0; i < 2; i++) {
        x[i] = TAKE(float, tokens *hidden);
        gates[i] = TAKE(float, tokens *gate_count);
        OK(moekit_residual_read(residuals[i], workspace, streams, carried, tokens, x[i], gates[i],
                                &failure));
    }
    assert_true(counters().launches > launches);
    check_rows("x", x[1], x[0], tokens, hidden, tolerance);
    check_rows("gates", gates[1], gates[0], tokens, gate_count, tolerance);

    float *want = copy_of(streams, tokens * width);
    float *next_weight = random_floats(width, 1);
    float *normed = TAKE(float, tokens *width);
    float *y = forward(reference_of(layer_spec, MOEKIT_QUANTIZE_NONE), x[0], tokens);
    OK(moekit_residual_write(residuals[0], y, gates[0], tokens, want, &failure));
    OK(moekit_residual_norm(residuals[0], want, next_weight, tokens, normed, &failure));
    int64_t bytes = tokens * width * 4;
    moekit_device_call call = {sizeof call,
                               .tokens = tokens,
                               .x = upload(streams, bytes),
                               .residual = residuals[1],
                               .next_weight = upload(next_weight, width * 4),
                               .next_normed = upload(NULL, bytes)};
    if (carried) call.carried = upload(carried, tokens * carried_width * 4);
    OK(moekit_device_forward(layer, workspace, &call, &failure));
    check_rows("streams", download(call.x, bytes), want, tokens, width, tolerance);
    check_rows("next norm", download(call.next_normed, bytes), normed, tokens, width, tolerance);

    call.residual = residuals[0];
    REFUSED(moekit_device_forward(layer, workspace, &call, &failure), "not on the layer's device");
    if (carried) return;
    OK(moekit_residual_forward(residuals[1], layer, workspace, streams, NULL, tokens, &failure));
    assert_memory_equal(streams, download(call.x, bytes), bytes);
}

static void check_every_way(const moekit_residual_spec *spec, int64_t carried_width) {
    for (int64_t tokens = 2; tokens < 200; tokens += 129) {
        check_residual(spec, 0, tokens, 0);
        check_residual(spec, carried_width, tokens, 60000);
    }
}

static void the_gated_residual_matches_the_reference(void **state) {
    int64_t width = STREAMS * odd.hidden;
    moekit_residual_spec spec = {sizeof spec,
                                 STREAMS,
                                 MOEKIT_RESIDUAL_GATED,
                                 1e-6F,
                                 matrix_of("F32", 1, width),
                                 matrix_of("int8-row", RANK, width),
                                 matrix_of("F16", width, RANK),
                                 matrix_of("BF16", STREAMS, width),
                                 .norm_less_one = true};
    check_every_way(&spec, width);
}

static void the_sinkhorn_residual_matches_the_reference(void **state) {
    moekit_residual_spec spec = {sizeof spec,
                                 STREAMS,
                                 MOEKIT_RESIDUAL_SINKHORN,
                                 1e-6F,
                                 matrix_of("F32", 1, odd.hidden),
                                 .mix = matrix_of("F32", MOST_GATES, STREAMS * odd.hidden),
                                 .mix_base = matrix_of("F32", 1, MOST_GATES),
                                 .mix_scale = matrix_of("F32", 1, 3),
                                 .iterations = 2,
                                 .sinkhorn_epsilon = 1e-3F};
    check_every_way(&spec, STREAMS);
}

int run_residual_tests(void) {
    const struct CMUnitTest tests[] = {TEST(the_gated_residual_matches_the_reference),
                                       TEST(the_sinkhorn_residual_matches_the_reference)};
    return cmocka_run_group_tests_name("streams", tests, NULL, NULL);
}
