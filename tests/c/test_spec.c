/* What a caller may get wrong in describing a layer, and callers of other releases. */
#include "support.h"

static const struct preset preset = {.hidden = 64,
                                     .intermediate_size = 32,
                                     .experts = 4,
                                     .top_k = 2,
                                     .shared_intermediate_size = 32};

static moekit_status create(const moekit_layer_spec *spec, const moekit_options *options) {
    moekit_layer *layer = NULL;
    moekit_status status = moekit_layer_create(spec, options, &layer, &failure);
    assert_true((status == MOEKIT_OK) == (layer != NULL));
    if (layer) status = moekit_layer_load(layer, &failure);
    moekit_layer_free(layer);
    return status;
}

/* Makes one change to a good layer `w`. */
#define REFUSED_WITH(recipe, change, phrase)                                                       \
    do {                                                                                           \
        struct preset_weights *w = weights_of(&preset, recipe);                                    \
        (change);                                                                                  \
        REFUSED(create(&w->spec, NULL), phrase);                                                   \
    } while (0)

static void a_rule_that_cannot_be_followed_is_refused(void **state) {
    REFUSED_WITH("F32", w->spec.routing = NULL, "routing is NULL");
    REFUSED_WITH("F32", w->routing.top_k = 5, "experts per token");
    REFUSED_WITH("F32", w->routing.experts = 1 << 20, "past the limits");
    REFUSED_WITH("F32", w->routing.groups = 3, "equal groups");
    REFUSED_WITH("F32", (w->routing.groups = 4, w->routing.groups_used = 1), "groups used");
    REFUSED_WITH("F32", w->routing.score = 9, "score");
    REFUSED_WITH("F32", w->routing.temperature = -1, "temperature");
    REFUSED_WITH("F32", w->routing.scale = NAN, "scale");
    REFUSED_WITH("F32", w->spec.limit = NAN, "limit");
    REFUSED_WITH("F32", w->spec.activation = MOEKIT_RELU_SQUARED, "has no gate");
}

static void a_matrix_that_does_not_fit_is_refused(void **state) {
    REFUSED_WITH("F32", w->experts[10].rows = 63, "down matrix of expert 2: its shape is [63, 32]");
    REFUSED_WITH("F32", w->spec.gate = NULL, "gate matrix of expert 0: it is missing");
    REFUSED_WITH("F32", w->spec.shared_down = NULL, "shared expert's down");
    REFUSED_WITH("F32", w->router.rows = 3, "the router");
    REFUSED_WITH("F32", w->experts[1].weights.data = NULL, "no weights");
    REFUSED_WITH("F32", w->experts[1].weights.format = 99, "unknown format 99");
    REFUSED_WITH("F32", w->experts[1].weights.format = MOEKIT_I32, "no format for weights");
    REFUSED_WITH("F32", w->experts[1].weights.format = MOEKIT_Q4_K, "whole number of Q4_K blocks");
    REFUSED_WITH("F32", w->experts[1].weights.row_stride = -4, "row stride");
    REFUSED_WITH("F32", w->experts[1].scales = w->experts[1].weights, "cannot have their scales");
    REFUSED_WITH("Q8_0", w->experts[1].weights.column_stride = 1, "no column stride");
    REFUSED_WITH("int8-row", w->experts[1].scales.data = NULL, "need scales");
    REFUSED_WITH("awq", w->experts[1].offsets.data = NULL, "need zero points");
    REFUSED_WITH("mlx-4bit", w->experts[1].offsets.format = MOEKIT_F32, "offsets in F32");

    int32_t groups[64] = {2};
    REFUSED_WITH("int4-g32",
                 (w->experts[1].column_groups = (moekit_strided_view){groups, MOEKIT_I32, 0, 0}),
                 "in group 2");
    groups[0] = 1;
    REFUSED_WITH("int4-g32",
                 (w->experts[1].column_groups = (moekit_strided_view){groups, MOEKIT_I32, 0, 0}),
                 "more than the group size");
}

static void unknown_options_are_refused(void **state) {
    const moekit_layer_spec *spec = &weights_of(&preset, "F32")->spec;
    moekit_options options = options_with(7, 1, NULL);
    REFUSED(create(spec, &options), "precision");
    options = options_with(MOEKIT_PRECISION_FAST, -1, NULL);
    REFUSED(create(spec, &options), "threads");
    options = options_with(MOEKIT_PRECISION_FAST, 1, "red\033[31m\xFF");
    REFUSED(create(spec, &options), "'red?[31m?' on this machine, which has: portable");
    REFUSED(create(spec, &(moekit_options){0}), "moekit_default_");
}

static void structs_of_older_and_newer_callers_work(void **state) {
    const moekit_layer_spec *spec = &weights_of(&preset, "F32")->spec;
    size_t older_size = offsetof(moekit_options, threads);
    size_t *older = take((int64_t)older_size);
    *older = older_size;
    OK(create(spec, (const moekit_options *)older));

    struct {
        moekit_options options;
        int64_t addition;
    } newer = {.options.size = sizeof newer};
    OK(create(spec, &newer.options));
    newer.addition = 1;
    REFUSED(create(spec, &newer.options), "does not know");

    moekit_layer_info info = {.size = offsetof(moekit_layer_info, intermediate_size),
                              .intermediate_size = -1};
    moekit_layer_describe(layer_of(spec, moekit_default_options()), &info);
    assert_true(info.hidden == preset.hidden && info.intermediate_size == -1);
}

static void a_layer_without_a_router_runs_its_experts_only(void **state) {
    moekit_layer_spec spec = weights_of(&preset, "F32")->spec;
    spec.router = NULL;
    const moekit_layer *layer = layer_of(&spec, moekit_default_options());
    float *x = random_floats(preset.hidden, 1);
    OK(moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x, 1, (int32_t[]){3}, (float[]){1}, 1,
                      x, &failure));
    REFUSED(moekit_forward(layer, workspace, x, NULL, 1, x, &failure), "without a router");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_rule_that_cannot_be_followed_is_refused),
        TEST(a_matrix_that_does_not_fit_is_refused),
        TEST(unknown_options_are_refused),
        TEST(structs_of_older_and_newer_callers_work),
        TEST(a_layer_without_a_router_runs_its_experts_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
