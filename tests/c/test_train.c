/* The backward pass: the reference against finite differences, and the rest against the reference.
 */
#include "disk_model.h"
#include "train_support.h"
#include "variants.h"

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static double loss_of(const struct model *m, const moekit_layer *layer, struct batch b) {
    double loss = dot(plain_forward(layer, b, m->hidden), b.dy, b.tokens * m->hidden);
    if (!b.dlogits) return loss;
    float *logits = TAKE(float, b.tokens * m->routing.experts);
    OK(moekit_logits(layer, workspace, b.x, b.tokens, logits, &failure));
    return loss + dot(logits, b.dlogits, b.tokens * m->routing.experts);
}

static void check_slopes(const struct model *m, const moekit_layer *layer, struct batch b,
                         const void *parameters, const float *gradient, int64_t count) {
    float *values = (float *)parameters;
    for (int64_t i = 0; i < count; i++) {
        float was = values[i];
        double losses[2];
        float places[2] = {was - 0x1p-10F, was + 0x1p-10F};
        for (int side = 0; side < 2; side++) {
            values[i] = places[side];
            losses[side] = loss_of(m, layer, b);
        }
        values[i] = was;
        double slope = (losses[1] - losses[0]) / (places[1] - places[0]);
        if (!(fabs(slope - gradient[i]) < 2e-3 * (1 + fabs(slope))))
            STOP("element %" PRId64 " of %" PRId64 ": %g, but the loss has a slope of %g", i, count,
                 gradient[i], slope);
    }
}

static void check_differences(const struct model *m, struct batch b) {
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
    struct result r = step(m, layer, b, false, ALL);
    check_slopes(m, layer, b, b.x, r.arrays[0], r.counts[0]);
    if (b.ids) check_slopes(m, layer, b, b.weights, r.arrays[1], r.counts[1]);
    for (int i = b.ids ? 1 : 0; i < TARGETS; i++)
        for (int64_t e = 0; e < count_of(m, i); e++) {
            const moekit_matrix *matrix = &m->matrices[i][e];
            int64_t size = matrix->rows * matrix->columns;
            check_slopes(m, layer, b, matrix->weights.data, r.arrays[2 + 2 * i] + e * size, size);
            if (matrix->bias.data)
                check_slopes(m, layer, b, matrix->bias.data, r.arrays[3 + 2 * i] + e * matrix->rows,
                             matrix->rows);
        }
    for (int i = 0; i < NORMS; i++)
        if (m->gains[i])
            check_slopes(m, layer, b, m->gains[i]->weights.data, r.arrays[FIRST_GAIN + i],
                         r.counts[FIRST_GAIN + i]);
}

static void every_routing_rule_matches_finite_differences(void **state) {
    static const int32_t table[] = {4, 1, 0, 2, -1, 2, -1, 5, 3};
    for (int i = 0; i < 4 * 4; i++) {
        struct model *m = float_model(tiny);
        int variant = i / 4;
        m->routing = (moekit_routing){sizeof m->routing, tiny.experts, tiny.top_k, i % 4,
                                      .renormalize = variant % 2};
        if (variant > 0) m->routing.temperature = 0.7F;
        if (variant > 1) m->routing.scale = 2.5F;
        if (variant == 1) {
            m->routing.groups = 3;
            m->routing.groups_used = 2;
            m->routing.correction_bias = random_floats(tiny.experts, 0.1F);
        }
        if (variant == 3) {
            m->routing.token_experts = table;
            m->routing.vocabulary = 3;
        }
        check_differences(m, batch_for(m, 3));
    }
}

static void every_activation_matches_finite_differences(void **state) {
    for (int i = 0; i < 2 * 3; i++) {
        struct preset preset = tiny;
        preset.activation = i % 3;
        preset.limit = i < 3 ? 0 : 0.8F;
        preset.shared_router = i % 2;
        struct model *m = float_model(preset);
        check_differences(m, routed_batch(m, 3));
    }
}

static void optional_parts_match_finite_differences_or_are_refused(void **state) {
    struct variant v;
    for (int i = 0; variant_at(i, "F32", (struct variant_sizes){5, 4, 3}, &v); i++) {
        struct model *m = model_from(*v.spec);
        struct batch b = batch_for(m, 2);
        if (v.trains) check_differences(m, b);
        else
            REFUSED(forward(trainable(m, options_with(MOEKIT_PRECISION_F32, 1, NULL)),
                            new_tape(false), b, b.dy),
                    "has no backward pass");
    }
}

static void check_vector_paths(const struct model *m, struct batch b, bool packed_recomputes) {
    struct result want = reference_step(m, b, ALL);
    for (int64_t level = 0; moekit_isa_name(level); level++) {
        moekit_options options = options_with(MOEKIT_PRECISION_F32, 1, moekit_isa_name(level));
        struct result got = step(m, trainable(m, options), b, false, ALL);
        check_rows("y", got.y, want.y, b.tokens, m->hidden, 1e-5);
        check_result(got, want, 1e-5);
        options.threads = 5;
        check_result(step(m, trainable(m, options), b, true, ALL), got, 0);
        check_result(step(m, layer_of(&m->spec, options), b, packed_recomputes, ALL), want, 1e-5);
    }
}

/* The larger batch gives the shared expert more tokens than one segment takes. */
static void vector_paths_match_the_reference_whatever_the_threads(void **state) {
    for (int i = 0; i < 2 * 3; i++) {
        struct preset preset = awkward;
        preset.activation = i % 3;
        preset.limit = i % 2 ? 0 : 1.5F;
        struct model *m = float_model(preset);
        int64_t tokens = i == 1 || i == 4 ? 600 : 9;
        check_vector_paths(m, i < 3 ? batch_for(m, tokens) : routed_batch(m, tokens), i % 2);
    }
}

static void optional_parts_match_the_reference_whatever_the_threads(void **state) {
    struct variant v;
    for (int i = 0; variant_at(i, "F32", (struct variant_sizes){70, 45, 19}, &v); i++) {
        struct model *m = model_from(*v.spec);
        if (v.trains) check_vector_paths(m, batch_for(m, v.spec->final_norm ? 600 : 9), i % 2);
        if (v.spec->final_norm) check_vector_paths(m, routed_batch(m, 9), true);
    }
}

/* The reference's backward pass uses segments too, so this checks them against passes too small to
 * need more than one. */
static void a_large_batch_is_the_sum_of_its_parts(void **state) {
    enum { PARTS = 13, PART = 100 };
    struct model *m = float_model(tiny);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch whole = batch_for(m, (int64_t)PARTS * PART);
    struct result want = step(m, layer, whole, false, ALL);
    struct result got = room_for(m, whole, ALL);
    moekit_tape *tapes[PARTS];
    struct batch parts[PARTS];
    for (int64_t i = 0; i < PARTS; i++) {
        int64_t at = i * PART * m->hidden;
        parts[i] = (struct batch){PART, whole.top_k, whole.x + at, whole.dy + at,
                                  .dlogits = whole.dlogits + i * PART * tiny.experts};
        OK(forward(layer, tapes[i] = new_tape(i % 2), parts[i], got.y + at));
    }
    for (int64_t i = 0; i < PARTS; i++) {
        got.gradients.x = got.arrays[0] + i * PART * m->hidden;
        got.gradients.routing_weights = got.arrays[1] + i * PART * tiny.top_k;
        got.gradients.accumulate = i > 0;
        OK(backward(layer, tapes[i], parts[i], got.gradients));
    }
    check_result(got, want, 1e-5);
    assert_memory_equal(got.arrays[0], want.arrays[0], got.counts[0] * sizeof(float));
}

static void each_gradient_can_be_asked_for_alone(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_FAST, 2, NULL));
    struct batch b = batch_for(m, 7);
    struct result want = step(m, layer, b, false, ALL);
    for (int i = 0; i < 2 * (ARRAYS + 1); i++) {
        step(m, layer, batch_for(m, 7), true, ALL); /* so that the scratch holds other numbers */
        struct result got = room_for(m, b, 1U << i / 2);
        moekit_tape *tape = new_tape(i % 2);
        OK(forward(layer, tape, b, got.y));
        step(m, layer, batch_for(m, 7), true, ALL);
        OK(backward(layer, tape, b, got.gradients));
        check_result(got, want, 0);
    }
}

/* As gpt-oss has them: gate and up in one array [experts, hidden, intermediate_size, 2]. */
static void weights_and_gradients_may_be_interleaved_and_transposed(void **state) {
    struct model *m = float_model(awkward);
    struct batch b = batch_for(m, 20);
    moekit_options options = options_with(MOEKIT_PRECISION_F32, 2, NULL);
    struct result want = step(m, trainable(m, options), b, false, ALL);
    int64_t intermediate_size = awkward.intermediate_size;
    int64_t size = intermediate_size * m->hidden;
    float *fused = TAKE(float, 2 * awkward.experts * size);
    float *dfused = TAKE(float, 2 * awkward.experts * size);
    float *dbias = TAKE(float, 2 * awkward.experts * intermediate_size);
    struct result got = room_for(m, b, ALL);
    for (int p = 0; p < 2; p++) {
        for (int64_t e = 0; e < awkward.experts; e++) {
            moekit_strided_view *view = &m->matrices[1 + p][e].weights;
            for (int64_t i = 0; i < size; i++)
                fused[2 * (e * size + i % m->hidden * intermediate_size + i / m->hidden) + p] =
                    ((const float *)view->data)[i];
            *view = (moekit_strided_view){fused + 2 * e * size + p, MOEKIT_F32, 8,
                                          8 * intermediate_size};
        }
        *target_in(&got.gradients, 1 + p) = (moekit_matrix_gradient){
            dfused + p, 8 * size, 8, 8 * intermediate_size, dbias + p, 8 * intermediate_size, 8};
    }
    const moekit_layer *layer = trainable(m, options);
    moekit_tape *tape = new_tape(false);
    OK(forward(layer, tape, b, got.y));
    OK(backward(layer, tape, b, got.gradients));
    for (int p = 0; p < 2; p++) {
        for (int64_t i = 0; i < awkward.experts * size; i++)
            got.arrays[4 + 2 * p][i] =
                dfused[2 * (i / size * size + i % m->hidden * intermediate_size +
                            i % size / m->hidden) +
                       p];
        for (int64_t i = 0; i < awkward.experts * intermediate_size; i++)
            got.arrays[5 + 2 * p][i] = dbias[2 * i + p];
    }
    check_result(got, want, 0);
}

static void changed_weights_are_seen_at_once(void **state) {
    struct model *m = float_model(awkward);
    float *correction = TAKE(float, awkward.experts);
    m->routing.correction_bias = correction;
    struct batch b = batch_for(m, 9);
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
    const moekit_layer *layer = trainable(m, options);
    OK(moekit_layer_load(layer, &failure));
    step(m, layer, b, false, ALL);
    fill_random(&seed, 1, correction, awkward.experts);
    for (int i = 0; i < TARGETS; i++)
        for (int64_t e = 0; e < count_of(m, i); e++) {
            const moekit_matrix *matrix = &m->matrices[i][e];
            fill_random(&seed, 0.1F, (float *)matrix->weights.data, matrix->rows * matrix->columns);
            fill_random(&seed, 0.1F, (float *)matrix->bias.data, matrix->rows);
        }
    check_result(step(m, layer, b, false, ALL), step(m, trainable(m, options), b, false, ALL), 0);
}

enum { INPUT_AND_ROUTER = 7 };

static void check_frozen(const struct model *m, moekit_quantize quantize) {
    static const double tolerances[] = {[MOEKIT_PRECISION_FAST] = 0.018,
                                        [MOEKIT_PRECISION_F32] = 2e-5,
                                        [MOEKIT_PRECISION_BF16] = 0.018};
    struct batch b = batch_for(m, 8);
    moekit_options options = options_with(MOEKIT_PRECISION_REFERENCE, 2, NULL);
    options.quantize = quantize;
    struct result want = step(m, layer_of(&m->spec, options), b, false, INPUT_AND_ROUTER);
    for (int i = 0; i < MK_COUNT(tolerances); i++) {
        options.precision = i;
        const moekit_layer *layer =
            i == MOEKIT_PRECISION_BF16 ? layer_of(&m->spec, options) : trainable(m, options);
        struct result got = step(m, layer, b, false, INPUT_AND_ROUTER);
        check_result(got, want, tolerances[i]);
        check_result(step(m, layer, b, true, INPUT_AND_ROUTER), got, 0);
    }
}

static void every_format_passes_gradients_on(void **state) {
    enum { SIZE = 256 };
    moekit_routing routing = {sizeof routing, .experts = 1, .top_k = 1, MOEKIT_SCORE_SIGMOID};
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        const moekit_matrix *w = matrix_of(recipe.name, SIZE, SIZE);
        struct model *m = model_from((moekit_layer_spec){
            sizeof(moekit_layer_spec), &routing, matrix_of("F32", 1, SIZE), w, w, .down = w});
        struct batch b = batch_for(m, 2);
        const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
        check_result(step(m, layer, b, i % 2, INPUT_AND_ROUTER),
                     reference_step(m, b, INPUT_AND_ROUTER), 2e-5);
    }
}

static void frozen_experts_pass_gradients_on_in_every_precision(void **state) {
    check_frozen(float_model(awkward), MOEKIT_QUANTIZE_INT4);
    check_frozen(float_model(awkward), MOEKIT_QUANTIZE_INT8);
    check_frozen(model_from(mixed_weights()->spec), MOEKIT_QUANTIZE_NONE);
}

static void streamed_experts_give_the_same_bits(void **state) {
    const struct disk_model *disk = disk_model_of(true, MOEKIT_PRECISION_FAST);
    struct model *m = model_from(disk->specs[0]);
    struct batch b = batch_for(m, 30);
    struct result want = step(m, disk->in_memory[0], b, false, ALL);
    for (int64_t top_k = 1; top_k <= 4; top_k += 3) {
        moekit_cache *cache = cache_of(top_k * buffer_bytes(disk));
        const moekit_layer *layer = cached_layer(disk, 0, cache, 3);
        check_result(step(m, layer, b, top_k > 1, ALL), want, 0);
        assert_true(counters_in(cache).misses > 2 * (int64_t)DISK_EXPERTS);
    }
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
    options.cache = cache_of(buffer_bytes(disk));
    check_result(step(m, trainable(m, options), b, false, ALL), want, 1e-3);
}

static void a_value_at_its_limit_gets_no_gradient(void **state) {
    static const float one = 1;
    moekit_routing routing = {sizeof routing, .experts = 1, .top_k = 1};
    moekit_matrix unit = moekit_dense_matrix(MOEKIT_F32, 1, 1, &one);
    struct model *m = model_from((moekit_layer_spec){sizeof(moekit_layer_spec), &routing, &unit,
                                                     &unit, &unit, &unit, .limit = 2});
    struct batch b = {2, 1, (float[]){2, -2}, .dy = (float[]){1, 1}};
    double sigmoid = 1 / (1 + exp(2));
    const float want[] = {0, (float)(-2 * sigmoid * (1 - 2 * (1 - sigmoid)))};
    struct result reference = reference_step(m, b, 1);
    check_rows("dx", reference.arrays[0], want, 1, 2, 1e-6);
    for (int64_t i = 0; moekit_isa_name(i); i++)
        check_result(step(m,
                          trainable(m, options_with(MOEKIT_PRECISION_F32, 1, moekit_isa_name(i))),
                          b, false, 1),
                     reference, 1e-5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_routing_rule_matches_finite_differences),
        TEST(every_activation_matches_finite_differences),
        TEST(vector_paths_match_the_reference_whatever_the_threads),
        TEST(optional_parts_match_finite_differences_or_are_refused),
        TEST(optional_parts_match_the_reference_whatever_the_threads),
        TEST(a_large_batch_is_the_sum_of_its_parts),
        TEST(each_gradient_can_be_asked_for_alone),
        TEST(weights_and_gradients_may_be_interleaved_and_transposed),
        TEST(changed_weights_are_seen_at_once),
        TEST(every_format_passes_gradients_on),
        TEST(frozen_experts_pass_gradients_on_in_every_precision),
        TEST(streamed_experts_give_the_same_bits),
        TEST(a_value_at_its_limit_gets_no_gradient),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
