/* Getting at a layer's weights: reading the router, loading a part, and raw matmuls. */
#include "disk_model.h"
#include "format/format.h"
#include "layer/layer.h"
#include <moekit/train.h>

static void check_router(const moekit_layer *layer, const char *name, const float *want,
                         const float *want_bias, int64_t rows, int64_t columns) {
    float *got = TAKE(float, rows *columns);
    float *bias = random_floats(rows, 1);
    OK(moekit_layer_read_router(layer, got, NULL, &failure));
    OK(moekit_layer_read_router(layer, NULL, bias, &failure));
    check_rows(name, got, want, rows, columns, 1e-6);
    assert_memory_equal(bias, want_bias, rows * sizeof *bias);
}

static void a_router_of_any_format_is_read_back(void **state) {
    static const float factor = 0.75F;
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        int64_t columns = moekit_row_bytes(recipe.weights, 296) < 0 ? 512 : 296;
        struct preset preset = {
            .hidden = columns, .intermediate_size = 1, .experts = 24, .top_k = 1};
        moekit_layer_spec spec = weights_of(&preset, "F16")->spec;
        moekit_matrix router = *matrix_from(&recipe, preset.experts, columns);
        float *bias = i % 2 ? random_floats(preset.experts, 1) : TAKE(float, preset.experts);
        if (i % 2) router.bias.data = bias;
        if (i % 3) router.factor = (moekit_strided_view){.data = &factor};
        spec.router = &router;
        float *want = TAKE(float, preset.experts *columns);
        OK(moekit_dequantize(&router, want, preset.experts * columns, &failure));
        for (int isa = 0; moekit_isa_name(isa); isa++)
            check_router(
                layer_of(&spec, options_with(MOEKIT_PRECISION_FAST, 1, moekit_isa_name(isa))),
                recipe.name, want, bias, preset.experts, columns);
        check_router(layer_of(&spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL)),
                     recipe.name, want, bias, preset.experts, columns);
    }
}

static void the_router_is_the_one_that_the_layer_uses(void **state) {
    enum { EXPERTS = 5, HIDDEN = 33 };
    struct preset preset = {
        .hidden = HIDDEN, .intermediate_size = 8, .experts = EXPERTS, .top_k = 1};
    moekit_layer_spec spec = weights_of(&preset, "F32")->spec;
    float given[EXPERTS * HIDDEN], before[EXPERTS * HIDDEN], got[EXPERTS * HIDDEN];
    fill_random(&seed, 1, given, MK_COUNT(given));
    memcpy(before, given, sizeof given);
    moekit_matrix router = moekit_dense_matrix(MOEKIT_F32, EXPERTS, HIDDEN, given);
    spec.router = &router;
    const moekit_layer *frozen = layer_of(&spec, moekit_default_options());
    moekit_layer *trainable = NULL;
    OK(moekit_layer_create_trainable(&spec, NULL, &trainable, &failure));
    at_end(trainable, release_layer);

    fill_random(&seed, 1, given, MK_COUNT(given));
    OK(moekit_layer_read_router(frozen, got, NULL, &failure));
    assert_memory_equal(got, before, sizeof got);
    OK(moekit_layer_read_router(trainable, got, NULL, &failure));
    assert_memory_equal(got, given, sizeof got);

    spec.router = NULL;
    REFUSED(
        moekit_layer_read_router(layer_of(&spec, moekit_default_options()), got, NULL, &failure),
        "without a router");
    REFUSED(moekit_layer_read_router(NULL, got, NULL, &failure), "layer is NULL");
}

static void only_the_named_part_is_loaded(void **state) {
    const struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    for (int i = 0; i < 6; i++) {
        moekit_experts_part part = i / 2;
        const moekit_layer *layer =
            cached_layer(model, 0, i % 2 ? cache_of(MOEKIT_UNLIMITED) : NULL, 2);
        OK(moekit_layer_load_experts(layer, part, &failure));
        for (int e = 0; e <= DISK_EXPERTS; e++) {
            bool wanted = part != (e < DISK_EXPERTS ? MOEKIT_SHARED_EXPERT : MOEKIT_ROUTED_EXPERTS);
            for (int p = 0; p < MK_PROJECTIONS; p++)
                assert_int_equal(mk_weights_ready(mk_expert_weights(layer, e, p)), wanted);
        }
        check_bits(model, 0, layer, 5);
        REFUSED(moekit_layer_load_experts(layer, 3, &failure), "part is 3");
    }
}

/* The layer of `spec` must give the bits of the same matrices with nothing added. */
static void check_raw(struct preset_weights *weights, moekit_precision precision, bool trainable) {
    static const int64_t offsets[] = {0, 3, 3, 60, 61};
    enum { EXPERTS = 4, REQUESTS = 61, WIDEST = 192 };
    moekit_options options = options_with(precision, 2, NULL);
    moekit_layer_spec specs[2] = {weights->spec, weights->spec};
    moekit_matrix plain[MK_PROJECTIONS * EXPERTS];
    for (int i = 0; i < MK_COUNT(plain); i++) {
        plain[i] = weights->experts[i];
        plain[i].factor.data = plain[i].divisor.data = plain[i].bias.data = NULL;
    }
    specs[1].gate = plain;
    specs[1].up = plain + EXPERTS;
    specs[1].down = plain + 2 * EXPERTS;
    moekit_layer *layers[2];
    for (int i = 0; i < 2; i++) {
        OK((trainable ? moekit_layer_create_trainable : moekit_layer_create)(&specs[i], &options,
                                                                             &layers[i], &failure));
        at_end(layers[i], release_layer);
    }
    float *x = random_floats(REQUESTS * WIDEST, 1);
    size_t bytes = sizeof(float[REQUESTS][WIDEST]);
    for (moekit_projection p = MOEKIT_GATE; p <= MOEKIT_DOWN; p++) {
        float *raw = take(bytes), *full = take(bytes), *want = take(bytes);
        OK(moekit_grouped_matmul_raw(layers[0], workspace, p, x, offsets, raw, &failure));
        OK(moekit_grouped_matmul(layers[0], workspace, p, x, offsets, full, &failure));
        OK(moekit_grouped_matmul(layers[1], workspace, p, x, offsets, want, &failure));
        assert_memory_equal(raw, want, bytes);
        assert_memory_not_equal(full, want, bytes);
    }
}

static void a_raw_matmul_has_no_factor_or_bias(void **state) {
    static const float zero = 0, three = 3;
    struct preset_weights *weights = mixed_weights();
    weights->experts[0].factor.data = &zero; /* which no caller could divide out again */
    weights->experts[6].divisor.data = &three;
    weights->experts[10].weights = matrix_of("MXFP4", 160, 192)->weights; /* its unit is not 1 */
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++)
        check_raw(weights, precision, false);
    for (int i = 0; i < 12; i++)
        weights->experts[i].factor.data = weights->experts[i].divisor.data = NULL;
    check_raw(weights, MOEKIT_PRECISION_F32, true);
}

static moekit_status place(struct mk_layout layout) {
    struct mk_packed packed;
    mk_packed_place(&packed, &(struct mk_pack_request){layout, .rows = 16, .columns = 512},
                    &(struct mk_arena){0});
    return mk_packed_check(&packed, &failure);
}

static void a_layout_needs_a_kernel_variant(void **state) {
    for (moekit_format id = 0; mk_format(id); id++) {
        struct mk_layout layout = mk_format(id)->layout;
        if (mk_format(id)->storage == MK_NO_WEIGHTS) continue;
        if (layout.group) OK(place(layout));
        else
            for (layout.group = 1; layout.group <= 512; layout.group++) OK(place(layout));
    }
    struct mk_layout layout = mk_format(MOEKIT_Q4_K)->layout;
    layout.group = 64;
    REFUSED(place(layout), "no kernel variant takes unsigned 4-bit codes in groups of 64");
    layout = mk_format(MOEKIT_IQ4_XS)->layout;
    layout.group = 16;
    REFUSED(place(layout), "signed 4-bit table entries");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_router_of_any_format_is_read_back), TEST(the_router_is_the_one_that_the_layer_uses),
        TEST(only_the_named_part_is_loaded),       TEST(a_raw_matmul_has_no_factor_or_bias),
        TEST(a_layout_needs_a_kernel_variant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
