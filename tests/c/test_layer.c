/* Whole layers: against the reference, and the promise of the same bits. */
#include "format/format.h"
#include "support.h"
#include <fenv.h>
#include <pthread.h>
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

static const struct preset odd = {.hidden = 70,
                                  .intermediate_size = 37,
                                  .experts = 6,
                                  .top_k = 3,
                                  .shared_intermediate_size = 50,
                                  .shared_router = true,
                                  .limit = 2};

static float *forward(const moekit_layer *layer, const float *x, int64_t tokens) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    float *y = TAKE(float, tokens *info.hidden);
    OK(moekit_forward(layer, workspace, x, NULL, tokens, y, &failure));
    return y;
}

/* The worst token measures 2.4% with one activation scale per K-block, and 3.1% with one per
 * super-block. Float weights do not quantise their activations. */
static double fast_tolerance(moekit_format format) {
    const struct mk_layout *layout = &mk_format(format)->layout;
    if (!mk_is_integer(layout)) return 1e-5;
    return mk_is_two_level(layout) ? 0.035 : 0.027;
}

static void check_against_reference(const char *what, const moekit_layer_spec *spec,
                                    moekit_quantize quantize) {
    enum { TOKENS = 11 };
    const double tolerances[] = {[MOEKIT_PRECISION_FAST] = fast_tolerance(spec->up->weights.format),
                                 [MOEKIT_PRECISION_F32] = 1e-5,
                                 [MOEKIT_PRECISION_BF16] = 0.01};
    int64_t hidden = spec->up->columns;
    float *x = random_floats(TOKENS * hidden, 1);
    moekit_options options = options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL);
    options.quantize = quantize;
    float *want = forward(layer_of(spec, options), x, TOKENS);
    for (int isa = 0; (options.isa = moekit_isa_name(isa)) != NULL; isa++)
        for (options.precision = 0; options.precision < MK_COUNT(tolerances); options.precision++)
            check_rows(what, forward(layer_of(spec, options), x, TOKENS), want, TOKENS, hidden,
                       tolerances[options.precision]);
}

static void every_format_matches_the_reference(void **state) {
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        struct preset preset = {.hidden = 170, .intermediate_size = 139, .experts = 3, .top_k = 2};
        while (moekit_row_bytes(recipe.weights, preset.intermediate_size) < 0 &&
               recipe.weights != MOEKIT_AWQ4)
            preset.hidden = ++preset.intermediate_size;
        check_against_reference(recipe.name, &weights_of(&preset, recipe.name)->spec,
                                MOEKIT_QUANTIZE_NONE);
    }
}

static void formats_mix_freely(void **state) {
    const moekit_layer_spec *spec = &mixed_weights()->spec;
    for (moekit_quantize quantize = 0; quantize <= MOEKIT_QUANTIZE_INT4; quantize++)
        check_against_reference("mixed", spec, quantize);
}

static void every_activation_matches_the_reference(void **state) {
    moekit_layer_spec spec = weights_of(&odd, "int8-row")->spec;
    check_against_reference("swiglu", &spec, MOEKIT_QUANTIZE_NONE);
    spec.activation = MOEKIT_GPT_OSS_GLU;
    check_against_reference("gpt-oss", &spec, MOEKIT_QUANTIZE_NONE);
    spec.activation = MOEKIT_RELU_SQUARED;
    spec.gate = spec.shared_gate = NULL;
    check_against_reference("squared ReLU", &spec, MOEKIT_QUANTIZE_NONE);
}

static void check_every_count(const moekit_layer *layer, int64_t step) {
    enum { TOKENS = 300 };
    float *x = random_floats(TOKENS * odd.hidden, 1);
    float *alone = TAKE(float, TOKENS *odd.hidden);
    for (int64_t at = 0; at < TOKENS * odd.hidden; at += odd.hidden)
        OK(moekit_forward(layer, workspace, x + at, NULL, 1, alone + at, &failure));
    for (int64_t count = 0; count <= TOKENS; count += step) {
        int64_t at = (TOKENS - count) * odd.hidden;
        assert_memory_equal(forward(layer, x + at, count), alone + at,
                            count * odd.hidden * sizeof(float));
    }
}

static double squared_error(const moekit_layer_spec *spec, moekit_options options, const float *x,
                            int64_t tokens) {
    const float *got = forward(layer_of(spec, options), x, tokens);
    options.precision = MOEKIT_PRECISION_F32;
    const float *want = forward(layer_of(spec, options), x, tokens);
    double sum = 0;
    for (int64_t i = 0; i < tokens * spec->up->columns; i++) sum += pow(got[i] - want[i], 2);
    return sum;
}

/* The error measures about two thirds of `fast`'s, so its square is under half. */
static void fine_rounds_less_than_fast_with_k_quants(void **state) {
    enum { TOKENS = 16 };
    static const char *const names[] = {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"};
    struct preset preset = {.hidden = 256, .intermediate_size = 256, .experts = 2, .top_k = 2};
    float *x = random_floats(TOKENS * preset.hidden, 1);
    for (int i = 0; i < MK_COUNT(names); i++) {
        const moekit_layer_spec *spec = &weights_of(&preset, names[i])->spec;
        double fast = squared_error(spec, options_with(MOEKIT_PRECISION_FAST, 1, NULL), x, TOKENS);
        double fine = squared_error(spec, options_with(MOEKIT_PRECISION_FINE, 1, NULL), x, TOKENS);
        if (!(fine < 0.7 * fast)) STOP("%s: %g in fine, %g in fast", names[i], fine, fast);
    }
}

static void a_token_does_not_depend_on_the_others(void **state) {
    const moekit_layer_spec *spec = &weights_of(&odd, "int4-g32")->spec;
    check_every_count(layer_of(spec, options_with(MOEKIT_PRECISION_FAST, 1, NULL)), 1);
    for (int isa = 0; moekit_isa_name(isa); isa++)
        for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_BF16; precision++)
            check_every_count(layer_of(spec, options_with(precision, 2, moekit_isa_name(isa))), 59);
}

static void the_thread_count_changes_no_bit(void **state) {
    static const int threads[] = {2, 3, 7, 64};
    static const int counts[] = {1, 5, 130};
    struct preset preset = odd;
    preset.hidden = 200;
    const moekit_layer_spec *spec = &weights_of(&preset, "gptq-act-order")->spec;
    float *x = random_floats(130 * preset.hidden, 1);
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++) {
        float *want = forward(layer_of(spec, options_with(precision, 1, NULL)), x, 130);
        for (int i = 0; i < MK_COUNT(threads); i++) {
            const moekit_layer *layer = layer_of(spec, options_with(precision, threads[i], NULL));
            for (int j = 0; j < MK_COUNT(counts); j++)
                assert_memory_equal(forward(layer, x, counts[j]), want,
                                    counts[j] * preset.hidden * sizeof(float));
        }
    }
}

static void workers_follow_the_callers_floating_point_mode(void **state) {
    const moekit_layer_spec *spec = &weights_of(&odd, "F32")->spec;
    const moekit_layer *alone = layer_of(spec, options_with(MOEKIT_PRECISION_F32, 1, NULL));
    const moekit_layer *shared = layer_of(spec, options_with(MOEKIT_PRECISION_F32, 4, NULL));
    float *x = random_floats(2000 * odd.hidden, 1);
    float *nearest = forward(shared, x, 2000);
    fesetround(FE_UPWARD);
    float *want = forward(alone, x, 2000);
    float *got = forward(shared, x, 2000);
    fesetround(FE_TONEAREST);
    assert_memory_not_equal(want, nearest, 2000 * odd.hidden * sizeof(float));
    assert_memory_equal(got, want, 2000 * odd.hidden * sizeof(float));
}

/* This must come before any test with more threads. OpenMP ends its surplus workers in the
 * background, and one that is ending may hold ASan's allocator lock, which then hangs the child. */
static void a_forked_child_can_go_on(void **state) {
#ifdef _WIN32
    skip();
#else
    const moekit_layer *layer =
        layer_of(&weights_of(&odd, "F32")->spec, options_with(MOEKIT_PRECISION_FAST, 2, NULL));
    float *x = random_floats(9 * odd.hidden, 1);
    float *want = forward(layer, x, 9);
    forward(layer, random_floats(2000 * odd.hidden, 1), 2000); /* so that there is a worker */
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        bool same = moekit_forward(layer, workspace, x, NULL, 9, x, NULL) == MOEKIT_OK;
        for (int64_t i = 0; i < 9 * odd.hidden; i++) same &= x[i] == want[i];
        _exit(!same);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
#endif
}

static void the_output_may_replace_the_input(void **state) {
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++) {
        const moekit_layer *layer =
            layer_of(&weights_of(&odd, "int8-row")->spec, options_with(precision, 2, NULL));
        float *x = random_floats(60 * odd.hidden, 1);
        float *want = forward(layer, x, 60);
        OK(moekit_forward(layer, workspace, x, NULL, 60, x, &failure));
        assert_memory_equal(x, want, 60 * odd.hidden * sizeof(float));
    }
}

/* The clamps and a sigmoid router would turn infinity into ordinary numbers. */
static void a_token_that_is_not_finite_stays_so_and_alone(void **state) {
    static const float poisons[] = {NAN, INFINITY, -INFINITY};
    struct preset preset = odd;
    preset.score = MOEKIT_SCORE_SIGMOID;
    const moekit_layer_spec *spec = &weights_of(&preset, "int8-row")->spec;
    for (int i = 0; i < 4 * MK_COUNT(poisons); i++) {
        const moekit_layer *layer = layer_of(spec, options_with(i % 4, 2, NULL));
        float *x = random_floats(3 * odd.hidden, 1);
        float *clean = forward(layer, x, 3);
        x[2 * odd.hidden - 1] = poisons[i / 4];
        float *y = forward(layer, x, 3);
        for (int64_t j = 0; j < 3 * odd.hidden; j++)
            assert_true(j / odd.hidden == 1 ? !isfinite(y[j]) : y[j] == clean[j]);
    }
}

struct caller {
    const moekit_layer *layer;
    const float *x;
    float *y;
    moekit_status status;
};

static void *call(void *argument) {
    struct caller *caller = argument;
    moekit_workspace *own = NULL;
    caller->status = moekit_workspace_create(&own, NULL);
    if (own)
        caller->status = moekit_forward(caller->layer, own, caller->x, NULL, 20, caller->y, NULL);
    moekit_workspace_free(own);
    return NULL;
}

static void threads_may_share_a_layer_that_is_still_loading(void **state) {
    enum { CALLERS = 6 };
    const moekit_layer_spec *spec = &weights_of(&odd, "awq")->spec;
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 1, NULL);
    float *x = random_floats(20 * odd.hidden, 1);
    float *want = forward(layer_of(spec, options), x, 20);
    const moekit_layer *layer = layer_of(spec, options);
    struct caller callers[CALLERS];
    pthread_t threads[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (struct caller){layer, x, TAKE(float, 20 * odd.hidden), MOEKIT_OK};
        assert_int_equal(pthread_create(&threads[i], NULL, call, &callers[i]), 0);
    }
    for (int i = 0; i < CALLERS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < CALLERS; i++) {
        assert_int_equal(callers[i].status, MOEKIT_OK);
        assert_memory_equal(callers[i].y, want, 20 * odd.hidden * sizeof(float));
    }
}

static void a_loaded_layer_no_longer_needs_its_source(void **state) {
    struct preset_weights *weights = weights_of(&odd, "F32");
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
    float *x = random_floats(9 * odd.hidden, 1);
    float *want = forward(layer_of(&weights->spec, options), x, 9);
    const moekit_layer *layer = layer_of(&weights->spec, options);
    OK(moekit_layer_load(layer, &failure));
    free_preset_weights(weights);
    memset(weights, 0, sizeof *weights);
    assert_memory_equal(forward(layer, x, 9), want, 9 * odd.hidden * sizeof(float));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_forked_child_can_go_on),
        TEST(every_format_matches_the_reference),
        TEST(formats_mix_freely),
        TEST(every_activation_matches_the_reference),
        TEST(fine_rounds_less_than_fast_with_k_quants),
        TEST(a_token_does_not_depend_on_the_others),
        TEST(the_thread_count_changes_no_bit),
        TEST(workers_follow_the_callers_floating_point_mode),
        TEST(the_output_may_replace_the_input),
        TEST(a_token_that_is_not_finite_stays_so_and_alone),
        TEST(threads_may_share_a_layer_that_is_still_loading),
        TEST(a_loaded_layer_no_longer_needs_its_source),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
