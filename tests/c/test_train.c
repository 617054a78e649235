/* The backward pass: the reference against finite differences, and the rest against the reference.
 */
#include "layer/description.h"

#include "disk_model.h"
#include <stdio.h>

enum { TARGETS = 8, ROUTER = 0, SHARED_ROUTER = 4 };

/* A layer's matrices in the order of moekit_gradients. */
struct model {
    moekit_layer_spec spec;
    moekit_routing routing;
    moekit_matrix *matrices[TARGETS];
    int64_t hidden;
};

static int64_t count_of(const struct model *m, int target) {
    if (!m->matrices[target]) return 0;
    return target > ROUTER && target < SHARED_ROUTER ? m->routing.experts : 1;
}

static struct model *model_from(moekit_layer_spec spec) {
    struct model *m = TAKE(struct model, 1);
    *m = (struct model){spec, *spec.routing, .hidden = spec.up->columns};
    m->spec.routing = &m->routing;
    const moekit_matrix **fields[] = {
        &m->spec.router,        &m->spec.gate,        &m->spec.up,        &m->spec.down,
        &m->spec.shared_router, &m->spec.shared_gate, &m->spec.shared_up, &m->spec.shared_down};
    for (int i = 0; i < TARGETS; i++) {
        m->matrices[i] = (moekit_matrix *)*fields[i];
        int64_t bytes = count_of(m, i) * (int64_t)sizeof(moekit_matrix);
        if (bytes) *fields[i] = m->matrices[i] = memcpy(take(bytes), *fields[i], bytes);
    }
    return m;
}

/* Every matrix has f32 weights and a bias of its own. */
static struct model *float_model(struct preset preset) {
    moekit_layer_spec spec = weights_of(&preset, "F32")->spec;
    if (preset.activation == MOEKIT_RELU_SQUARED) spec.gate = spec.shared_gate = NULL;
    struct model *m = model_from(spec);
    for (int i = 0; i < TARGETS; i++)
        for (int64_t e = 0; e < count_of(m, i); e++) {
            moekit_matrix *matrix = &m->matrices[i][e];
            *matrix = *matrix_of("F32", matrix->rows, matrix->columns);
            matrix->bias.data = random_floats(matrix->rows, 0.3F);
        }
    return m;
}

static void release_layer(void *layer) { moekit_layer_free(layer); }
static void release_tape(void *tape) { moekit_tape_free(tape); }

static moekit_layer *trainable(const struct model *m, moekit_options options) {
    moekit_layer *layer = NULL;
    OK(moekit_layer_create_trainable(&m->spec, &options, &layer, &failure));
    return at_end(layer, release_layer);
}

static moekit_tape *new_tape(bool recompute) {
    moekit_tape *tape = NULL;
    OK(moekit_tape_create(recompute, &tape, &failure));
    return at_end(tape, release_tape);
}

/* The loss is y . dy + logits . dlogits. With `ids` the routing is given. */
struct batch {
    int64_t tokens, slots;
    float *x, *dy, *dlogits, *weights;
    int32_t *token_ids, *ids;
};

static struct batch batch_for(const struct model *m, int64_t tokens) {
    struct batch b = {tokens,
                      m->routing.slots,
                      random_floats(tokens * m->hidden, 1),
                      random_floats(tokens * m->hidden, 1),
                      random_floats(tokens * m->routing.experts, 0.1F),
                      .token_ids = TAKE(int32_t, tokens)};
    for (int32_t t = 0; t < tokens; t++) b.token_ids[t] = t % 3;
    return b;
}

/* With empty slots and repeats, and nothing for the last expert. */
static struct batch routed_batch(const struct model *m, int64_t tokens) {
    struct batch b = batch_for(m, tokens);
    b.slots = 5;
    b.dlogits = NULL;
    b.weights = random_floats(tokens * b.slots, 1);
    b.ids = TAKE(int32_t, tokens * b.slots);
    for (int64_t i = 0; i < tokens * b.slots; i++)
        b.ids[i] = (int32_t)(random_bits(&seed) % m->routing.experts) - 1;
    return b;
}

/* All gradients as one list: x, the routing weights, then each target's weights and bias. */
enum { ARRAYS = 2 + 2 * TARGETS, ALL = (1 << ARRAYS) - 1 };

struct result {
    float *y, *arrays[ARRAYS];
    int64_t counts[ARRAYS];
    moekit_gradients gradients;
};

static moekit_matrix_gradient *target_in(moekit_gradients *g, int target) {
    moekit_matrix_gradient *targets[] = {&g->router,    &g->gate,          &g->up,
                                         &g->down,      &g->shared_router, &g->shared_gate,
                                         &g->shared_up, &g->shared_down};
    return targets[target];
}

/* The arrays start as noise. */
static struct result room_for(const struct model *m, struct batch b, unsigned wanted) {
    struct result r = {TAKE(float, b.tokens * m->hidden),
                       .counts = {b.tokens * m->hidden, b.tokens * b.slots},
                       moekit_default_gradients()};
    for (int i = b.ids ? 1 : 0; i < TARGETS; i++) {
        const moekit_matrix *matrix = m->matrices[i];
        if (!matrix) continue;
        r.counts[2 + 2 * i] = count_of(m, i) * matrix->rows * matrix->columns;
        r.counts[3 + 2 * i] = matrix->bias.data ? count_of(m, i) * matrix->rows : 0;
    }
    for (int i = 0; i < ARRAYS; i++) {
        if (!(wanted >> i & 1)) r.counts[i] = 0;
        if (r.counts[i]) r.arrays[i] = random_floats(r.counts[i], 1);
    }
    r.gradients.x = r.arrays[0];
    r.gradients.routing_weights = r.arrays[1];
    for (int i = 0; i < TARGETS; i++)
        *target_in(&r.gradients, i) =
            (moekit_matrix_gradient){r.arrays[2 + 2 * i], .bias = r.arrays[3 + 2 * i]};
    return r;
}

static moekit_status forward(const moekit_layer *layer, moekit_tape *tape, struct batch b,
                             float *y) {
    if (b.ids)
        return moekit_tape_experts(layer, workspace, tape, MOEKIT_ALL_EXPERTS, b.x, b.tokens, b.ids,
                                   b.weights, b.slots, y, &failure);
    return moekit_tape_forward(layer, workspace, tape, b.x, b.token_ids, b.tokens, y, &failure);
}

static moekit_status backward(const moekit_layer *layer, const moekit_tape *tape, struct batch b,
                              moekit_gradients gradients) {
    return moekit_backward(layer, workspace, tape, b.dy, b.dlogits, b.tokens, &gradients, &failure);
}

static float *plain_forward(const moekit_layer *layer, struct batch b, int64_t hidden) {
    float *y = TAKE(float, b.tokens *hidden);
    OK(b.ids ? moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, b.x, b.tokens, b.ids, b.weights,
                              b.slots, y, &failure)
             : moekit_forward(layer, workspace, b.x, b.token_ids, b.tokens, y, &failure));
    return y;
}

static struct result step(const struct model *m, const moekit_layer *layer, struct batch b,
                          bool recompute, unsigned wanted) {
    struct result r = room_for(m, b, wanted);
    moekit_tape *tape = new_tape(recompute);
    OK(forward(layer, tape, b, r.y));
    assert_memory_equal(r.y, plain_forward(layer, b, m->hidden),
                        b.tokens * m->hidden * sizeof *r.y);
    OK(backward(layer, tape, b, r.gradients));
    return r;
}

static struct result reference_step(const struct model *m, struct batch b, unsigned wanted) {
    return step(m, trainable(m, options_with(MOEKIT_PRECISION_REFERENCE, 2, NULL)), b, false,
                wanted);
}

/* A tolerance of 0 wants the same bits. A lone number may be a sum that nearly cancels. */
static void check_result(struct result got, struct result want, double tolerance) {
    for (int i = 0; i < ARRAYS; i++) {
        if (!got.counts[i]) continue;
        char name[32];
        snprintf(name, sizeof name, "gradient %d", i);
        if (tolerance > 0)
            check_rows(name, got.arrays[i], want.arrays[i], 1, got.counts[i],
                       got.counts[i] > 1 ? tolerance : 10 * tolerance);
        else if (memcmp(got.arrays[i], want.arrays[i], got.counts[i] * sizeof(float)) != 0)
            STOP("%s has other bits", name);
    }
}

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
            check_slopes(m, layer, b, matrix->bias.data, r.arrays[3 + 2 * i] + e * matrix->rows,
                         matrix->rows);
        }
}

static const struct preset tiny = {
    .hidden = 4, .width = 3, .experts = 6, .slots = 3, .shared_width = 2, .shared_router = true};

static void every_routing_rule_matches_finite_differences(void **state) {
    static const int32_t table[] = {4, 1, 0, 2, -1, 2, -1, 5, 3};
    for (int i = 0; i < 4 * 4; i++) {
        struct model *m = float_model(tiny);
        int variant = i / 4;
        m->routing = (moekit_routing){sizeof m->routing, tiny.experts, tiny.slots, i % 4,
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

static const struct preset awkward = {
    .hidden = 70, .width = 41, .experts = 5, .slots = 2, .shared_width = 50, .shared_router = true};

/* The larger batch gives the shared expert more tokens than one wave takes. */
static void vector_paths_match_the_reference_whatever_the_threads(void **state) {
    for (int i = 0; i < 2 * 3; i++) {
        struct preset preset = awkward;
        preset.activation = i % 3;
        preset.limit = i % 2 ? 0 : 1.5F;
        struct model *m = float_model(preset);
        int64_t tokens = i == 1 || i == 4 ? 600 : 9;
        struct batch b = i < 3 ? batch_for(m, tokens) : routed_batch(m, tokens);
        struct result want = reference_step(m, b, ALL);
        for (int64_t level = 0; moekit_isa_name(level); level++) {
            moekit_options options = options_with(MOEKIT_PRECISION_F32, 1, moekit_isa_name(level));
            struct result got = step(m, trainable(m, options), b, false, ALL);
            check_rows("y", got.y, want.y, tokens, m->hidden, 1e-5);
            check_result(got, want, 1e-5);
            options.threads = 5;
            check_result(step(m, trainable(m, options), b, true, ALL), got, 0);
            check_result(step(m, layer_of(&m->spec, options), b, i % 2, ALL), want, 1e-5);
        }
    }
}

/* The reference shares the waves, so this checks them against passes too small to need any. */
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
        parts[i] = (struct batch){PART, whole.slots, whole.x + at, whole.dy + at,
                                  .dlogits = whole.dlogits + i * PART * tiny.experts};
        OK(forward(layer, tapes[i] = new_tape(i % 2), parts[i], got.y + at));
    }
    for (int64_t i = 0; i < PARTS; i++) {
        got.gradients.x = got.arrays[0] + i * PART * m->hidden;
        got.gradients.routing_weights = got.arrays[1] + i * PART * tiny.slots;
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

/* As gpt-oss has them: gate and up in one array [experts, hidden, width, 2]. */
static void weights_and_gradients_may_be_interleaved_and_transposed(void **state) {
    struct model *m = float_model(awkward);
    struct batch b = batch_for(m, 20);
    moekit_options options = options_with(MOEKIT_PRECISION_F32, 2, NULL);
    struct result want = step(m, trainable(m, options), b, false, ALL);
    int64_t width = awkward.width;
    int64_t size = width * m->hidden;
    float *fused = TAKE(float, 2 * awkward.experts * size);
    float *dfused = TAKE(float, 2 * awkward.experts * size);
    float *dbias = TAKE(float, 2 * awkward.experts * width);
    struct result got = room_for(m, b, ALL);
    for (int p = 0; p < 2; p++) {
        for (int64_t e = 0; e < awkward.experts; e++) {
            moekit_grid *grid = &m->matrices[1 + p][e].weights;
            for (int64_t i = 0; i < size; i++)
                fused[2 * (e * size + i % m->hidden * width + i / m->hidden) + p] =
                    ((const float *)grid->data)[i];
            *grid = (moekit_grid){fused + 2 * e * size + p, MOEKIT_F32, 8, 8 * width};
        }
        *target_in(&got.gradients, 1 + p) =
            (moekit_matrix_gradient){dfused + p, 8 * size, 8, 8 * width, dbias + p, 8 * width, 8};
    }
    const moekit_layer *layer = trainable(m, options);
    moekit_tape *tape = new_tape(false);
    OK(forward(layer, tape, b, got.y));
    OK(backward(layer, tape, b, got.gradients));
    for (int p = 0; p < 2; p++) {
        for (int64_t i = 0; i < awkward.experts * size; i++)
            got.arrays[4 + 2 * p][i] =
                dfused[2 * (i / size * size + i % m->hidden * width + i % size / m->hidden) + p];
        for (int64_t i = 0; i < awkward.experts * width; i++)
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
    static const double tolerances[] = {[MOEKIT_PRECISION_FAST] = 3e-2,
                                        [MOEKIT_PRECISION_F32] = 2e-5,
                                        [MOEKIT_PRECISION_BF16] = 3e-2};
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
    struct preset preset = {
        .hidden = 256, .width = 256, .experts = 2, .slots = 2, .score = MOEKIT_SCORE_SIGMOID};
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        struct model *m = model_from(weights_of(&preset, recipe.name)->spec);
        m->routing.renormalize = false;
        check_frozen(m, MOEKIT_QUANTIZE_NONE);
    }
    check_frozen(float_model(awkward), MOEKIT_QUANTIZE_INT4);
    check_frozen(float_model(awkward), MOEKIT_QUANTIZE_INT8);
    check_frozen(model_from(mixed_weights()->spec), MOEKIT_QUANTIZE_NONE);
}

static void streamed_experts_give_the_same_bits(void **state) {
    const struct disk_model *disk = disk_model_of(true, MOEKIT_PRECISION_FAST);
    struct model *m = model_from(disk->specs[0]);
    struct batch b = batch_for(m, 30);
    struct result want = step(m, disk->in_memory[0], b, false, ALL);
    for (int64_t slots = 1; slots <= 4; slots += 3) {
        moekit_cache *cache = cache_of(slots * slot_bytes(disk));
        const moekit_layer *layer = cached_layer(disk, 0, cache, 3);
        check_result(step(m, layer, b, slots > 1, ALL), want, 0);
        assert_true(counters_in(cache).misses > 2 * (int64_t)DISK_EXPERTS);
    }
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
    options.cache = cache_of(slot_bytes(disk));
    check_result(step(m, trainable(m, options), b, false, ALL), want, 1e-3);
}

static void a_value_at_its_limit_gets_no_gradient(void **state) {
    static const float one = 1;
    moekit_routing routing = {sizeof routing, .experts = 1, .slots = 1};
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

static void a_token_that_is_not_finite_spoils_no_other(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = batch_for(m, 8);
    struct result want = step(m, layer, b, false, 1);
    b.x[3] = NAN;
    b.x[m->hidden] = INFINITY;
    struct result got = step(m, layer, b, false, ALL);
    assert_true(isnan(got.y[0]) && isnan(got.arrays[0][0]) && isnan(got.arrays[2][0]));
    assert_memory_equal(got.arrays[0] + 2 * m->hidden, want.arrays[0] + 2 * m->hidden,
                        6 * m->hidden * sizeof(float));
}

static void no_tokens_give_zeros(void **state) {
    struct model *m = float_model(awkward);
    struct batch b = {0};
    for (int i = 0; i < 2; i++) {
        moekit_precision precision = i ? MOEKIT_PRECISION_REFERENCE : MOEKIT_PRECISION_F32;
        struct result got = step(m, trainable(m, options_with(precision, 2, NULL)), b, false, ALL);
        for (int a = 2; a < ARRAYS; a++)
            assert_memory_equal(got.arrays[a], TAKE(float, got.counts[a]),
                                got.counts[a] * sizeof(float));
    }
}

static void a_tape_is_a_copy_that_can_be_used_again(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = batch_for(m, 40);
    struct result want = step(m, layer, b, false, ALL);
    int64_t requests = b.tokens * b.slots;
    float *logits = TAKE(float, 2 * b.tokens * awkward.experts);
    float *weights = TAKE(float, 2 * requests);
    int32_t *ids = TAKE(int32_t, 2 * requests);
    OK(moekit_logits(layer, workspace, b.x, b.tokens, logits, &failure));
    OK(moekit_route(layer, workspace, b.x, NULL, b.tokens, ids, weights, &failure));

    moekit_tape *tape = new_tape(false);
    moekit_tape *small = new_tape(true);
    OK(forward(layer, small, b, want.y));
    OK(forward(layer, tape, batch_for(m, 50), TAKE(float, 50 * m->hidden)));
    int64_t bytes = moekit_tape_bytes(tape);
    OK(forward(layer, tape, b, b.x));
    assert_int_equal(moekit_tape_bytes(tape), bytes);
    assert_true(moekit_tape_bytes(small) < bytes / 3);
    assert_memory_equal(b.x, want.y, b.tokens * m->hidden * sizeof(float));
    float *taped_logits = logits + b.tokens * awkward.experts;
    OK(moekit_tape_routing(tape, b.tokens, taped_logits, ids + requests, weights + requests,
                           &failure));
    assert_memory_equal(logits, taped_logits, b.tokens * awkward.experts * sizeof *logits);
    assert_memory_equal(ids, ids + requests, requests * sizeof *ids);
    assert_memory_equal(weights, weights + requests, requests * sizeof *weights);

    struct result got = room_for(m, b, ALL);
    OK(backward(layer, tape, b, got.gradients));
    got.gradients.x = got.arrays[0] = b.dy;
    OK(backward(layer, tape, b, got.gradients));
    check_result(got, want, 0);
}

static void the_routed_and_the_shared_part_add_up(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = routed_batch(m, 6);
    struct result want = step(m, layer, b, false, ALL);
    struct result parts[] = {room_for(m, b, 0x3FF), room_for(m, b, 1 | (ALL & ~0x3FF))};
    moekit_tape *tape = new_tape(false);
    for (int i = 0; i < 2; i++) {
        OK(moekit_tape_experts(layer, workspace, tape, MOEKIT_ROUTED_EXPERTS + i, b.x, b.tokens,
                               b.ids, b.weights, b.slots, parts[i].y, &failure));
        OK(backward(layer, tape, b, parts[i].gradients));
        if (i == 0) REFUSED(backward(layer, tape, b, want.gradients), "'shared_gate': the taped");
    }
    for (int64_t i = 0; i < want.counts[0]; i++)
        parts[0].arrays[0][i] = parts[1].arrays[0][i] += parts[0].arrays[0][i];
    check_result(parts[0], want, 1e-6);
    check_result(parts[1], want, 1e-6);
}

static void mistakes_are_refused(void **state) {
    struct model *m = float_model(tiny);
    m->matrices[3][2].bias.data = NULL;
    moekit_options options = options_with(MOEKIT_PRECISION_F32, 1, NULL);
    const moekit_layer *layer = trainable(m, options);
    struct batch b = batch_for(m, 4);
    struct result r = room_for(m, b, 1);
    moekit_tape *tape = new_tape(false);
    REFUSED(backward(layer, NULL, b, r.gradients), "tape is NULL");
    REFUSED(backward(layer, tape, b, r.gradients), "no forward pass");
    REFUSED(moekit_tape_routing(tape, 0, NULL, NULL, NULL, &failure), "no forward pass");
    OK(forward(layer, tape, b, r.y));
    REFUSED(backward(trainable(m, options), tape, b, r.gradients), "another layer's");
    REFUSED(backward(layer, tape, batch_for(m, 5), r.gradients), "tokens is 5, but");
    REFUSED(backward(layer, tape, (struct batch){.tokens = 4}, r.gradients), "dy is NULL");
    REFUSED(backward(layer, tape, b, (moekit_gradients){0}), "moekit_default_");
    REFUSED(backward(layer, tape, b, room_for(m, b, ALL).gradients),
            "'down': the matrix has no bias");
    moekit_gradients router = room_for(m, b, 4).gradients;
    router.router.row_stride = 18;
    REFUSED(backward(layer, tape, b, router), "whole number of floats");
    router.router.row_stride = -16;
    REFUSED(backward(layer, tape, b, router), "a stride is -16");

    struct batch routed = routed_batch(m, 4);
    OK(forward(layer, tape, routed, r.y));
    REFUSED(backward(layer, tape, routed, router), "'router': the taped pass used no such");
    REFUSED(backward(layer, tape, b, r.gradients), "did not use the router");
    REFUSED(moekit_tape_routing(tape, 4, b.dlogits, NULL, NULL, &failure), "no logits");
    routed.ids[1] = 6;
    REFUSED(forward(layer, tape, routed, r.y), "asks for expert 6");
    REFUSED(backward(layer, tape, routed, r.gradients), "the last one failed");
    routed.tokens = (int64_t)1 << 40;
    REFUSED(forward(layer, tape, routed, r.y), "past a tape's limit");

    moekit_layer *other = NULL;
    options.precision = MOEKIT_PRECISION_BF16;
    REFUSED(moekit_layer_create_trainable(&m->spec, &options, &other, &failure), "no bf16");
    OK(mk_spec_layer(&m->spec, (struct mk_shard){0, 2, 1}, false, NULL, &other, &failure));
    REFUSED(forward(at_end(other, release_layer), tape, b, r.y), "spread over ranks");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_routing_rule_matches_finite_differences),
        TEST(every_activation_matches_finite_differences),
        TEST(vector_paths_match_the_reference_whatever_the_threads),
        TEST(a_large_batch_is_the_sum_of_its_parts),
        TEST(each_gradient_can_be_asked_for_alone),
        TEST(weights_and_gradients_may_be_interleaved_and_transposed),
        TEST(changed_weights_are_seen_at_once),
        TEST(every_format_passes_gradients_on),
        TEST(streamed_experts_give_the_same_bits),
        TEST(a_value_at_its_limit_gets_no_gradient),
        TEST(a_token_that_is_not_finite_spoils_no_other),
        TEST(no_tokens_give_zeros),
        TEST(a_tape_is_a_copy_that_can_be_used_again),
        TEST(the_routed_and_the_shared_part_add_up),
        TEST(mistakes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
