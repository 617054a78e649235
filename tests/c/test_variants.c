/* The description's optional parts: the reference against the formulas of moekit/layer.h, written
 * out here in doubles, and the tuned paths against the reference. */
#include "disk_model.h"
#include "layer/layer.h"
#include "variants.h"

static const struct variant_sizes uneven = {70, 45, 37}, blocks = {96, 160, 64};

static double *copy_of(const double *v, int64_t count) {
    return memcpy(TAKE(double, count), v, count * sizeof *v);
}

static double *times(const moekit_matrix *matrix, const double *v) {
    const float *w = matrix->weights.data;
    double *out = TAKE(double, matrix->rows);
    for (int64_t r = 0; r < matrix->rows; r++)
        for (int64_t c = 0; c < matrix->columns; c++) out[r] += w[r * matrix->columns + c] * v[c];
    return out;
}

static double *normed(const moekit_norm *norm, int64_t expert, const double *v, int64_t width) {
    double *out = copy_of(v, width);
    if (!norm) return out;
    const float *gain = norm->gain->weights.data;
    if (norm->gain->rows > 1) gain += expert * width;
    double squares = 0;
    for (int64_t i = 0; i < width; i++) {
        out[i] *= (double)norm->gain_offset + gain[i];
        squares += pow(norm->gain_first ? out[i] : v[i], 2);
    }
    for (int64_t i = 0; i < width; i++) out[i] /= sqrt(squares / (double)width + norm->epsilon);
    return out;
}

static double sigmoid(double v) { return 1 / (1 + exp(-v)); }

static double curve(const moekit_layer_spec *spec, double g) {
    switch (spec->activation) {
    case MOEKIT_GPT_OSS_GLU: return g * sigmoid(spec->alpha * g);
    case MOEKIT_RELU_SQUARED: return pow(fmax(g, 0), 2);
    case MOEKIT_GELU_TANH: return g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * pow(g, 3))));
    case MOEKIT_RELU: return fmax(g, 0);
    case MOEKIT_SITU: return spec->gate_cap * tanh(g / spec->gate_cap) * sigmoid(g);
    default: return g * sigmoid(g);
    }
}

static double *expert_of(const moekit_layer_spec *spec, const moekit_matrix *gate,
                         const moekit_matrix *up, const moekit_matrix *down, double limit,
                         const double *v) {
    double *h = times(up, v);
    const double *g = gate ? times(gate, v) : NULL;
    for (int64_t i = 0; i < up->rows; i++) {
        if (!g) h[i] = curve(spec, h[i]);
        else if (limit > 0) h[i] = fmin(curve(spec, g[i]), limit) * fmax(-limit, fmin(h[i], limit));
        else if (spec->up_cap > 0)
            h[i] = curve(spec, g[i]) * spec->up_cap * tanh(h[i] / spec->up_cap);
        else h[i] = curve(spec, g[i]) * (h[i] + (spec->activation == MOEKIT_GPT_OSS_GLU));
    }
    return times(down, h);
}

static double *routed_sum(const moekit_layer_spec *spec, const double *x, int64_t hidden) {
    const double *exact = times(spec->router, normed(spec->router_norm, 0, x, hidden));
    float logits[VARIANT_EXPERTS];
    for (int e = 0; e < VARIANT_EXPERTS; e++) logits[e] = (float)exact[e];
    int32_t ids[VARIANT_TOP_K];
    float weights[VARIANT_TOP_K];
    OK(moekit_route_logits(spec->routing, workspace, logits, NULL, 1, ids, weights, &failure));
    int64_t width = spec->up->columns;
    double *z = normed(spec->input_norm, 0, spec->latent_in ? times(spec->latent_in, x) : x, width);
    double *sum = TAKE(double, width);
    for (int k = 0; k < VARIANT_TOP_K; k++) {
        int32_t e = ids[k];
        double *v = copy_of(z, width);
        for (int64_t i = 0; spec->weight_on_input && i < width; i++) v[i] *= weights[k];
        if (e < VARIANT_EXPERTS - spec->identity_experts)
            v = expert_of(spec, spec->gate ? &spec->gate[e] : NULL, &spec->up[e], &spec->down[e],
                          spec->limit, v);
        v = normed(spec->output_norm, e, v, width);
        for (int64_t i = 0; i < width; i++)
            sum[i] += spec->weight_on_input ? v[i] : weights[k] * v[i];
    }
    sum = normed(spec->sum_norm, 0, sum, width);
    return spec->latent_out ? times(spec->latent_out, sum) : sum;
}

static void formula(const moekit_layer_spec *spec, const float *token, int64_t hidden, float *y) {
    double *x = TAKE(double, hidden);
    for (int64_t i = 0; i < hidden; i++) x[i] = token[i];
    double *sum = routed_sum(spec, x, hidden);
    if (spec->shared_up) {
        double *shared = expert_of(spec, spec->shared_gate, spec->shared_up, spec->shared_down,
                                   spec->shared_limit, x);
        shared = normed(spec->shared_output_norm, 0, shared, hidden);
        double weight = spec->shared_router ? sigmoid(*times(spec->shared_router, x)) : 1;
        for (int64_t i = 0; i < hidden; i++) sum[i] += weight * shared[i];
    }
    sum = normed(spec->final_norm, 0, sum, hidden);
    for (int64_t i = 0; i < hidden; i++) y[i] = (float)sum[i];
}

static float *forward(const moekit_layer *layer, const float *x, int64_t tokens) {
    float *y = TAKE(float, tokens * layer->info.hidden);
    OK(moekit_forward(layer, workspace, x, NULL, tokens, y, &failure));
    return y;
}

static const moekit_layer *reference_of(const moekit_layer_spec *spec) {
    return layer_of(spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
}

static void the_reference_follows_the_formula(void **state) {
    enum { TOKENS = 5 };
    int64_t hidden = uneven.hidden;
    struct variant v;
    for (int index = 0; variant_at(index, "F32", uneven, &v); index++) {
        float *x = random_floats(TOKENS * hidden, 1);
        float *want = TAKE(float, TOKENS *hidden);
        for (int64_t at = 0; at < TOKENS * hidden; at += hidden)
            formula(v.spec, x + at, hidden, want + at);
        check_rows(v.name, forward(reference_of(v.spec), x, TOKENS), want, TOKENS, hidden, 2e-6);
    }
}

/* A token has the same bits alone on one thread as among others on several. */
static void check_tuned(const struct variant *v, moekit_options options, const float *x,
                        int64_t tokens, const float *want) {
    static const double tolerances[] = {[MOEKIT_PRECISION_FAST] = 0.05,
                                        [MOEKIT_PRECISION_F32] = 1e-5,
                                        [MOEKIT_PRECISION_BF16] = 0.03};
    const moekit_layer *layer = layer_of(v->spec, options);
    int64_t hidden = layer->info.hidden;
    float *got = forward(layer, x, tokens);
    check_rows(v->name, got, want, tokens, hidden, tolerances[options.precision]);
    options.threads = 1;
    int64_t last = (tokens - 1) * hidden;
    assert_memory_equal(forward(layer_of(v->spec, options), x + last, 1), got + last,
                        hidden * sizeof *got);
}

static void check_every_level(const char *recipe, struct variant_sizes sizes, int64_t tokens) {
    struct variant v;
    for (int index = 0; variant_at(index, recipe, sizes, &v); index++) {
        float *x = random_floats(tokens * sizes.hidden, 1);
        float *want = forward(reference_of(v.spec), x, tokens);
        for (int64_t level = 0; moekit_isa_name(level); level++)
            for (int precision = 0; precision < MOEKIT_PRECISION_REFERENCE; precision++)
                check_tuned(&v, options_with(precision, 3, moekit_isa_name(level)), x, tokens,
                            want);
    }
}

static void tuned_paths_match_the_reference(void **state) {
    check_every_level("F32", uneven, 53);
    check_every_level("Q4_0", blocks, 6);
}

static void a_token_that_is_not_finite_stays_alone(void **state) {
    int64_t hidden = blocks.hidden;
    struct variant v;
    for (int index = 0; variant_at(index, "Q8_0", blocks, &v); index++) {
        const moekit_layer *layer = layer_of(v.spec, options_with(MOEKIT_PRECISION_FAST, 2, NULL));
        float *x = random_floats(2 * hidden, 1);
        float *clean = forward(layer, x, 2);
        x[3] = INFINITY;
        OK(moekit_forward(layer, workspace, x, NULL, 2, x, &failure));
        for (int64_t i = 0; i < hidden; i++) assert_true(isnan(x[i]));
        assert_memory_equal(x + hidden, clean + hidden, hidden * sizeof *x);
    }
}

static void the_least_budget_gives_the_same_bits(void **state) {
    enum { TOKENS = 9 };
    struct variant v;
    for (int index = 0; variant_at(index, "Q8_0", blocks, &v); index++) {
        moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
        float *x = random_floats(TOKENS * blocks.hidden, 1);
        float *want = forward(layer_of(v.spec, options), x, TOKENS);
        options.cache = cache_of(MOEKIT_UNLIMITED);
        options.cache = cache_of(layer_of(v.spec, options)->cached_layer->largest);
        assert_memory_equal(forward(layer_of(v.spec, options), x, TOKENS), want,
                            TOKENS * blocks.hidden * sizeof *x);
        assert_true(counters_in(options.cache).evictions > 0);
    }
}

static void the_parts_add_up_unless_a_norm_joins_them(void **state) {
    enum { TOKENS = 3 };
    int64_t count = TOKENS * uneven.hidden;
    struct variant v;
    for (int index = 0; variant_at(index, "F32", uneven, &v); index++) {
        const moekit_layer *layer = layer_of(v.spec, options_with(MOEKIT_PRECISION_F32, 2, NULL));
        float *x = random_floats(count, 1);
        int32_t ids[TOKENS * VARIANT_TOP_K];
        float weights[TOKENS * VARIANT_TOP_K];
        OK(moekit_route(layer, workspace, x, NULL, TOKENS, ids, weights, &failure));
        float *sum = TAKE(float, count);
        for (int part = MOEKIT_ROUTED_EXPERTS; part <= MOEKIT_SHARED_EXPERT; part++) {
            float *y = TAKE(float, count);
            moekit_status status = moekit_experts(layer, workspace, part, x, TOKENS, ids, weights,
                                                  VARIANT_TOP_K, y, &failure);
            if (v.spec->final_norm) REFUSED(status, "final_norm");
            else OK(status);
            for (int64_t i = 0; i < count; i++) sum[i] += y[i];
        }
        if (!v.spec->final_norm)
            check_rows(v.name, sum, forward(layer, x, TOKENS), TOKENS, uneven.hidden, 1e-6);
    }
}

static void check_route(moekit_routing routing, const float logits[4], const int32_t want_ids[2],
                        double first_weight, double second_weight) {
    routing.size = sizeof routing;
    routing.experts = 4;
    routing.top_k = 2;
    int32_t ids[2];
    float weights[2];
    OK(moekit_route_logits(&routing, workspace, logits, NULL, 1, ids, weights, &failure));
    assert_memory_equal(ids, want_ids, sizeof ids);
    check_rows("weights", weights, (float[]){(float)first_weight, (float)second_weight}, 1, 2,
               1e-6);
}

static void the_rarer_routing_rules_follow_their_formulas(void **state) {
    static const float logits[] = {1.7F, 2, -1, 0.5F};
    /* On the scores, this bias would lift expert 3 above all others. */
    static const float bias[] = {0, 0, 0, 1.3F};
    check_route((moekit_routing){.score = MOEKIT_SCORE_SIGMOID,
                                 .correction_bias = bias,
                                 .bias_on_logits = true},
                logits, (int32_t[]){1, 3}, sigmoid(2), sigmoid(0.5));
    double sum = sigmoid(2) + sigmoid(0.5) + 0.25;
    check_route((moekit_routing){.score = MOEKIT_SCORE_SIGMOID,
                                 .fixed_experts = 1,
                                 .renormalize = true,
                                 .renormalize_epsilon = 0.25F},
                logits, (int32_t[]){1, 3}, sigmoid(2) / sum, sigmoid(0.5) / sum);
    double gap = 2 * tanh(1) - 2 * tanh(0.85);
    check_route((moekit_routing){.score = MOEKIT_SCORE_WINNERS_SOFTMAX, .logit_cap = 2}, logits,
                (int32_t[]){1, 0}, sigmoid(gap), sigmoid(-gap));
    /* Expert 0 is within 20% of the winner, and no other is that close to expert 0. */
    check_route((moekit_routing){.score = MOEKIT_SCORE_SPARSEMIXER, .jitter = 0.1F}, logits,
                (int32_t[]){1, 0}, sigmoid(0.3), 1);
}

#define REFUSED_WITH(change, phrase)                                                               \
    do {                                                                                           \
        moekit_layer_spec spec = *v.spec;                                                          \
        moekit_layer *layer = NULL;                                                                \
        change;                                                                                    \
        REFUSED(moekit_layer_create(&spec, NULL, &layer, &failure), phrase);                       \
    } while (0)

static void parts_that_do_not_fit_are_refused(void **state) {
    struct variant v;
    for (int index = 0; variant_at(index, "F32", uneven, &v); index++)
        if (v.spec->final_norm) break;
    REFUSED_WITH(spec.latent_out = NULL, "latent_out: it is missing");
    REFUSED_WITH(spec.latent_out = spec.latent_in, "latent_out: its shape");
    REFUSED_WITH(spec.sum_norm = spec.final_norm, "sum_norm: its gain: its shape");
    REFUSED_WITH(spec.identity_experts = 1, "identity_experts cannot be combined with output_norm");
    REFUSED_WITH(spec.identity_experts = VARIANT_EXPERTS, "identity_experts");
    REFUSED_WITH(spec.alpha = 1, "only MOEKIT_GPT_OSS_GLU takes alpha");
    REFUSED_WITH(spec.up_cap = 1, "only MOEKIT_SITU");
    moekit_norm negative = {sizeof negative, .epsilon = -1};
    REFUSED_WITH(spec.input_norm = &negative, "input_norm: epsilon is -1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_reference_follows_the_formula),
        TEST(tuned_paths_match_the_reference),
        TEST(a_token_that_is_not_finite_stays_alone),
        TEST(the_least_budget_gives_the_same_bits),
        TEST(the_parts_add_up_unless_a_norm_joins_them),
        TEST(the_rarer_routing_rules_follow_their_formulas),
        TEST(parts_that_do_not_fit_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
