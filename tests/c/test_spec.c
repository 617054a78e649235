/* What a caller may get wrong in describing a layer, and callers of other releases. */
#include "base/sized.h"
#include "disk_model.h"
#include <moekit/mlp.h>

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
    REFUSED_WITH("F32", w->spec.activation = 9, "activation");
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

/* `call` fills `out`, and must do the same whether that starts from zeros or from its defaults. */
#define CHECK_ZEROED(name, call)                                                                   \
    do {                                                                                           \
        moekit_##name results[2];                                                                  \
        memset(results, 0, sizeof results);                                                        \
        results[1].size = sizeof results[1];                                                       \
        for (moekit_##name *out = results; out < results + 2; out++) {                             \
            call;                                                                                  \
        }                                                                                          \
        assert_int_equal(results[0].size, mk_first_size_moekit_##name);                            \
        assert_memory_equal(&results[0].size + 1, &results[1].size + 1,                            \
                            results[0].size - sizeof(size_t));                                     \
    } while (0)

static void release_mlp(void *mlp) { moekit_mlp_free(mlp); }

static void a_zeroed_struct_is_filled(void **state) {
    const moekit_layer *layer =
        layer_of(&weights_of(&preset, "F32")->spec, moekit_default_options());
    CHECK_ZEROED(layer_info, moekit_layer_describe(layer, out));
    moekit_cache *cache = cache_of(1 << 20);
    CHECK_ZEROED(cache_counters, moekit_cache_count(cache, out));

    moekit_mlp_spec sizes = {sizeof sizes, .input = 3,   .hidden = 4,
                             .output = 2,  .experts = 2, .top_k = 1};
    moekit_mlp *mlp = NULL;
    OK(moekit_mlp_create(&sizes, 1, NULL, &mlp, &failure));
    at_end(mlp, release_mlp);
    CHECK_ZEROED(mlp_spec, moekit_mlp_describe(mlp, out));
    CHECK_ZEROED(mlp_parameter, OK(moekit_mlp_parameter_at(mlp, 1, out, &failure)));

    moekit_residual_spec streams = {sizeof streams,
                                    .streams = 2,
                                    .epsilon = 1e-6F,
                                    .norm = matrix_of("F32", 1, 16),
                                    .down = matrix_of("F32", 4, 16),
                                    .up = matrix_of("F32", 16, 4),
                                    .inject = matrix_of("F32", 2, 16)};
    const moekit_residual *residual = residual_of(&streams, moekit_default_options());
    CHECK_ZEROED(residual_info, moekit_residual_describe(residual, out));
}

static void earlier_names_are_the_same_things(void **state) {
    moekit_routing routing = {sizeof routing, 8, 2, .group_rank = MOEKIT_GROUP_BEST};
    assert_true(routing.slots == 2 && routing.top_k == 2 &&
                routing.group_score == MOEKIT_GROUP_BEST);
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer_of(&weights_of(&preset, "F32")->spec, moekit_default_options()),
                          &info);
    assert_true(info.width == 32 && info.shared_width == 32 && info.slots == 2);
    moekit_departure departure = moekit_default_departure();
    const moekit_routing_stats *stats = &departure;
    assert_int_equal(stats->size, sizeof *stats);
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
        TEST(a_zeroed_struct_is_filled),
        TEST(earlier_names_are_the_same_things),
        TEST(a_layer_without_a_router_runs_its_experts_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
