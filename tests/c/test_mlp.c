/* The MLP model against its dense masked form in double, and that form's finite differences. */
#include "mlp_support.h"

enum { WIDEST = 32 };

static void release_tape(void *tape) { moekit_mlp_tape_free(tape); }

static moekit_mlp_tape *tape_of(bool recompute) {
    moekit_mlp_tape *tape;
    OK(moekit_mlp_tape_create(recompute, &tape, &failure));
    return at_end(tape, release_tape);
}

/* Its loss is y . dy + gates . dgates + logits . dlogits. */
struct batch {
    int64_t tokens;
    float *x, *dy, *dgates, *dlogits;
};

static struct batch batch_of(moekit_mlp_spec spec, int64_t tokens) {
    struct batch batch = {.tokens = tokens};
    batch.x = random_floats(tokens * spec.input, 1);
    batch.dy = random_floats(tokens * spec.output, 1);
    batch.dgates = random_floats(tokens * spec.experts, 1);
    batch.dlogits = random_floats(tokens * spec.experts, 0.1F);
    return batch;
}

struct result {
    float *y, *gates, *dx;
};

static struct result train(moekit_mlp *mlp, const struct batch *batch, bool recompute) {
    int64_t tokens = batch->tokens;
    struct result result = {random_floats(tokens * mlp->spec.output, 1),
                            random_floats(tokens * mlp->spec.experts, 1),
                            random_floats(tokens * mlp->spec.input, 1)};
    moekit_mlp_tape *tape = tape_of(recompute);
    OK(moekit_mlp_tape_forward(mlp, workspace, tape, batch->x, tokens, result.y, result.gates,
                               &failure));
    OK(moekit_mlp_backward(mlp, workspace, tape, batch->dy, batch->dgates, batch->dlogits, tokens,
                           result.dx, &failure));
    return result;
}

static void apply(const float *values, struct mk_mlp_linear linear, const double *in, double *out) {
    for (int64_t i = 0; i < linear.rows; i++) {
        out[i] = values[linear.bias + i];
        for (int64_t j = 0; j < linear.columns; j++)
            out[i] += values[linear.weight + i * linear.columns + j] * in[j];
    }
}

static void dense_expert(const moekit_mlp *mlp, int64_t expert, const double *x, double *out) {
    double in[WIDEST];
    memcpy(in, x, sizeof in);
    for (int64_t depth = 0;; depth++) {
        struct mk_mlp_linear linear = mk_mlp_linear(&mlp->spec, expert, depth);
        apply(mlp->values, linear, in, out);
        if (depth > mlp->spec.hidden_layers) return;
        double mean = 0;
        double variance = mlp->spec.epsilon;
        for (int64_t i = 0; i < linear.rows; i++) mean += out[i] / (double)linear.rows;
        for (int64_t i = 0; i < linear.rows; i++)
            variance += pow(out[i] - mean, 2) / (double)linear.rows;
        for (int64_t i = 0; i < linear.rows; i++) {
            double z = (out[i] - mean) / sqrt(variance) * mlp->values[linear.gain + i] +
                       mlp->values[linear.shift + i];
            in[i] = z * (1 + erf(z / sqrt(2))) / 2;
        }
    }
}

static void dense_gates(const moekit_mlp_spec *spec, const double *logits, double *gates) {
    double sum = 0;
    for (int64_t e = 0; e < spec->experts; e++) {
        int64_t better = 0;
        for (int64_t other = 0; other < spec->experts; other++) better += logits[other] > logits[e];
        gates[e] = better < spec->top_k ? exp(logits[e]) : 0;
        sum += spec->renormalize ? gates[e] : exp(logits[e]);
    }
    for (int64_t e = 0; e < spec->experts; e++) gates[e] /= sum;
}

/* Returns the loss. `result` may be NULL. */
static double dense(const moekit_mlp *mlp, const struct batch *batch, const struct result *result) {
    const moekit_mlp_spec *spec = &mlp->spec;
    double loss = 0;
    for (int64_t t = 0; t < batch->tokens; t++) {
        double x[WIDEST] = {0};
        double logits[WIDEST] = {0};
        double gates[WIDEST] = {0};
        double out[WIDEST] = {0};
        for (int64_t i = 0; i < spec->input; i++) x[i] = batch->x[t * spec->input + i];
        apply(mlp->values, mk_mlp_router(spec), x, logits);
        dense_gates(spec, logits, gates);
        for (int64_t e = 0, at = t * spec->experts; e < spec->experts; e++, at++) {
            dense_expert(mlp, e, x, out);
            loss += gates[e] * batch->dgates[at] + logits[e] * batch->dlogits[at];
            if (result) result->gates[at] = (float)gates[e];
            for (int64_t i = 0; i < spec->output; i++) {
                loss += gates[e] * out[i] * batch->dy[t * spec->output + i];
                if (result) result->y[t * spec->output + i] += (float)(gates[e] * out[i]);
            }
        }
    }
    return loss;
}

static float *differences(const moekit_mlp *mlp, const struct batch *batch, float *values,
                          int64_t count) {
    float *slopes = TAKE(float, count);
    double before = dense(mlp, batch, NULL);
    for (int64_t i = 0; i < count; i++) {
        float kept = values[i];
        values[i] += 0x1p-21F;
        slopes[i] = (float)((dense(mlp, batch, NULL) - before) / ((double)values[i] - kept));
        values[i] = kept;
    }
    return slopes;
}

static void check_against_dense(moekit_mlp_spec spec) {
    enum { TOKENS = 9 };
    struct batch batch = batch_of(spec, TOKENS);
    moekit_mlp *mlp = mlp_of(spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
    struct result want = {TAKE(float, TOKENS *spec.output), TAKE(float, TOKENS *spec.experts),
                          differences(mlp, &batch, batch.x, TOKENS * spec.input)};
    dense(mlp, &batch, &want);
    float *slopes = differences(mlp, &batch, mlp->values, mk_mlp_floats(&spec));
    for (int level = 0;; level++) {
        struct result got = train(mlp, &batch, false);
        check_rows("y", got.y, want.y, TOKENS, spec.output, 2e-5);
        check_rows("gates", got.gates, want.gates, TOKENS, spec.experts, 2e-6);
        check_rows("dx", got.dx, want.dx, TOKENS, spec.input, 1e-4);
        for (int64_t i = 0; i < moekit_mlp_parameter_count(mlp); i++) {
            moekit_mlp_parameter p = moekit_default_mlp_parameter();
            OK(moekit_mlp_parameter_at(mlp, i, &p, &failure));
            check_rows(p.name, p.gradient, slopes + (p.values - mlp->values), 1, p.count, 1e-4);
        }
        if (!moekit_isa_name(level)) return;
        mlp = mlp_of(spec, options_with(MOEKIT_PRECISION_FAST, 2, moekit_isa_name(level)));
    }
}

static void equals_the_dense_form(void **state) {
    moekit_mlp_spec spec = small_spec();
    check_against_dense(spec);
    spec.renormalize = true;
    spec.hidden_layers = 0;
    spec.output = 19;
    spec.epsilon = 0.1F;
    check_against_dense(spec);
    spec.hidden_layers = 2;
    spec.hidden = 5;
    spec.top_k = spec.experts;
    check_against_dense(spec);
}

/* With a gain of 0, the shift is GELU's argument. */
static void check_gelu(struct mk_norm_kernels kernels) {
    enum { POINTS = 30001 };
    float *shift = TAKE(float, POINTS);
    for (int i = 0; i < POINTS; i++) shift[i] = (float)i / 1000 - 15;
    shift[0] = -1e30F;
    shift[POINTS - 1] = 1e30F;
    struct mk_layer_norm norm = {TAKE(float, POINTS), shift, POINTS, .epsilon = 1};
    float *row = TAKE(float, POINTS);
    float *gelu = TAKE(float, POINTS);
    float *slopes = TAKE(float, POINTS);
    for (int i = 0; i < POINTS; i++) slopes[i] = 1;
    kernels.forward(&norm, row, gelu);
    kernels.backward(&norm, row, 1, slopes, TAKE(float, POINTS), TAKE(float, POINTS));
    for (int i = 0; i < POINTS; i++) {
        double z = shift[i];
        double below = erfc(-z / sqrt(2)) / 2;
        double slope = below + z * exp(-z * z / 2) / sqrt(2 * M_PI);
        double allowed = (1e-6 + 1e-7 * fmin(z * z, 144)) * fabs(z * below) + 1e-31;
        if (!(fabs(gelu[i] - z * below) <= allowed && fabs(slopes[i] - slope) <= 5e-7))
            STOP("at %g: %.9g with a slope of %.9g", z, gelu[i], slopes[i]);
    }
}

static void gelu_is_exact(void **state) {
    check_gelu(mk_norm_reference);
    for (int level = 0; moekit_isa_name(level); level++) {
        struct mk_kernels kernels;
        OK(mk_kernels_init(&kernels, moekit_isa_name(level), NULL, &failure));
        check_gelu(kernels.norm);
    }
}

#define SAME_FLOATS(a, b, count) assert_memory_equal(a, b, (count) * sizeof(float))

/* Enough tokens for several chunks and segments. */
static void bits_depend_on_no_threads_or_tape(void **state) {
    enum { TOKENS = 2100 };
    moekit_mlp_spec spec = small_spec();
    struct batch batch = batch_of(spec, TOKENS);
    moekit_mlp *first = mlp_of(spec, options_with(MOEKIT_PRECISION_F32, 1, NULL));
    struct result want = train(first, &batch, false);
    for (int threads = 2; threads <= 5; threads += 3) {
        moekit_mlp *mlp = mlp_of(spec, options_with(MOEKIT_PRECISION_F32, threads, NULL));
        struct result got = train(mlp, &batch, threads == 2);
        SAME_FLOATS(got.y, want.y, TOKENS * spec.output);
        SAME_FLOATS(got.dx, want.dx, TOKENS * spec.input);
        SAME_FLOATS(mlp->gradients, first->gradients, mk_mlp_floats(&spec));
    }
    float *y = TAKE(float, TOKENS *spec.output);
    float *gates = TAKE(float, TOKENS *spec.experts);
    OK(moekit_mlp_forward(first, workspace, batch.x, TOKENS, y, gates, &failure));
    SAME_FLOATS(y, want.y, TOKENS * spec.output);
    SAME_FLOATS(gates, want.gates, TOKENS * spec.experts);
    int32_t *ids = TAKE(int32_t, TOKENS * spec.top_k);
    float *weights = TAKE(float, TOKENS *spec.top_k);
    OK(moekit_mlp_route(first, workspace, batch.x, TOKENS, ids, weights, &failure));
    for (int64_t i = 0; i < TOKENS * spec.top_k; i++)
        SAME_FLOATS(&weights[i], &gates[i / spec.top_k * spec.experts + ids[i]], 1);
}

static void gradients_add_up_over_tapes(void **state) {
    enum { TOKENS = 1500, PART = 500 };
    moekit_mlp_spec spec = small_spec();
    struct batch batch = batch_of(spec, TOKENS);
    batch.dgates = batch.dlogits = NULL;
    moekit_mlp *whole = mlp_of(spec, moekit_default_options());
    moekit_mlp *parts = mlp_of(spec, moekit_default_options());
    struct result want = train(whole, &batch, false);
    train(parts, &batch, false);
    moekit_mlp_clear_gradients(parts);
    moekit_mlp_tape *tapes[TOKENS / PART];
    float *x = TAKE(float, PART *spec.input);
    float *y = TAKE(float, PART *spec.output);
    for (int i = 0; i < TOKENS / PART; i++) {
        memcpy(x, batch.x + i * PART * spec.input, PART * spec.input * sizeof *x);
        tapes[i] = tape_of(i == 1);
        OK(moekit_mlp_tape_forward(parts, workspace, tapes[i], x, PART, y, NULL, &failure));
        SAME_FLOATS(y, want.y + i * PART * spec.output, PART * spec.output);
    }
    assert_true(moekit_mlp_tape_bytes(tapes[1]) < moekit_mlp_tape_bytes(tapes[0]) / 2);
    for (int i = 0; i < TOKENS / PART; i++)
        OK(moekit_mlp_backward(parts, workspace, tapes[i], batch.dy + i * PART * spec.output, NULL,
                               NULL, PART, i ? x : NULL, &failure));
    SAME_FLOATS(x, want.dx + (TOKENS - PART) * spec.input, PART * spec.input);
    check_rows("gradients", parts->gradients, whole->gradients, 1, mk_mlp_floats(&spec), 1e-5);
}

static void an_idle_expert_gets_zeros(void **state) {
    moekit_mlp_spec spec = small_spec();
    moekit_mlp *mlp = mlp_of(spec, moekit_default_options());
    moekit_mlp_parameter bias = moekit_default_mlp_parameter();
    moekit_mlp_parameter idle = moekit_default_mlp_parameter();
    OK(moekit_mlp_parameter_named(mlp, "router.bias", &bias, &failure));
    OK(moekit_mlp_parameter_named(mlp, "experts.1.linear.0.weight", &idle, &failure));
    bias.values[1] = -50;
    idle.values[0] = NAN; /* which a dense pass would spread */
    struct batch batch = batch_of(spec, 40);
    train(mlp, &batch, false);
    int64_t floats = mk_mlp_expert_floats(&spec);
    SAME_FLOATS(idle.gradient, TAKE(float, floats), floats);
    assert_true(fabsf(idle.gradient[-1]) > 0 && fabsf(idle.gradient[floats]) > 0);
}

static void a_token_that_is_not_finite_stays_alone(void **state) {
    enum { TOKENS = 5 };
    moekit_mlp_spec spec = small_spec();
    moekit_mlp *mlp = mlp_of(spec, moekit_default_options());
    struct batch batch = batch_of(spec, TOKENS);
    struct result want = train(mlp, &batch, false);
    batch.x[0] = NAN;
    batch.x[spec.input] = INFINITY;
    struct result got = train(mlp, &batch, false);
    for (int i = 0; i < 2 * spec.output; i++) assert_true(isnan(got.y[i]));
    SAME_FLOATS(got.y + 2 * spec.output, want.y + 2 * spec.output, (TOKENS - 2) * spec.output);
    REFUSED(moekit_mlp_step(mlp, workspace, NULL, &failure), "the gradients: router.weight");
    SAME_FLOATS(mlp->values, mlp_of(spec, moekit_default_options())->values, mk_mlp_floats(&spec));
}

static void backward_needs_its_forward(void **state) {
    moekit_mlp *mlp = mlp_of(small_spec(), moekit_default_options());
    moekit_mlp *twin = mlp_of(small_spec(), moekit_default_options());
    struct batch batch = batch_of(small_spec(), 4);
    float *y = TAKE(float, 4 * mlp->spec.output);
    moekit_mlp_tape *tape = tape_of(false);
#define FORWARD(x, tokens)                                                                         \
    moekit_mlp_tape_forward(mlp, workspace, tape, x, tokens, y, NULL, &failure)
#define BACKWARD(mlp, tape, dy, tokens)                                                            \
    moekit_mlp_backward(mlp, workspace, tape, dy, NULL, NULL, tokens, NULL, &failure)
    REFUSED(BACKWARD(mlp, NULL, batch.dy, 4), "tape is NULL");
    REFUSED(BACKWARD(mlp, tape, batch.dy, 4), "no forward pass");
    OK(FORWARD(batch.x, 4));
    REFUSED(BACKWARD(mlp, tape, batch.dy, 3), "tokens is 3, but that of the tape's");
    REFUSED(moekit_mlp_tape_routing(tape, 5, NULL, NULL, NULL, &failure), "tokens is 5");
    REFUSED(BACKWARD(twin, tape, batch.dy, 4), "another model");
    REFUSED(BACKWARD(mlp, tape, NULL, 4), "dy is NULL");
    OK(BACKWARD(mlp, tape, batch.dy, 4));
    OK(moekit_mlp_step(mlp, workspace, NULL, &failure));
    REFUSED(BACKWARD(mlp, tape, batch.dy, 4), "a step has changed");
    OK(FORWARD(NULL, 0));
    OK(BACKWARD(mlp, tape, NULL, 0));
    REFUSED(FORWARD(batch.x, -1), "the number of tokens");
    REFUSED(BACKWARD(mlp, tape, NULL, 0), "no forward pass");
}

static void refuses_what_makes_no_model(void **state) {
    moekit_mlp *mlp;
#define WITH(change, phrase)                                                                       \
    do {                                                                                           \
        moekit_mlp_spec spec = small_spec();                                                       \
        moekit_options options = moekit_default_options();                                         \
        (change);                                                                                  \
        REFUSED(moekit_mlp_create(&spec, 0, &options, &mlp, &failure), phrase);                    \
        assert_null(mlp);                                                                          \
    } while (0)
    WITH(spec.size = 0, "moekit_default_");
    WITH(spec.output = 0, "output is 0");
    WITH(spec.hidden_layers = -1, "hidden_layers is -1");
    WITH(spec.top_k = 4, "slots is 4, outside the range 1 to 3");
    WITH(spec.epsilon = NAN, "epsilon is");
    WITH(spec.input = INT64_MAX, "past the limit");
    WITH(spec.experts = MOEKIT_MAX_EXPERTS, "the number of tensors");
    WITH(spec.hidden = MOEKIT_MAX_DIMENSION, "the number of parameters");
    WITH(options.quantize = MOEKIT_QUANTIZE_INT8, "takes no quantize");

    mlp = mlp_of(small_spec(), moekit_default_options());
    moekit_mlp_parameter parameter = moekit_default_mlp_parameter();
    static const char *const names[] = {"",
                                        "router",
                                        "experts.3.linear.0.bias",
                                        "experts.2.norm.2.bias",
                                        "experts.01.linear.0.bias",
                                        "experts.99999999999999999999.linear.0.bias"};
    for (int i = 0; i < MK_COUNT(names); i++)
        REFUSED(moekit_mlp_parameter_named(mlp, names[i], &parameter, &failure), "no parameter");
    REFUSED(moekit_mlp_parameter_at(mlp, moekit_mlp_parameter_count(mlp), &parameter, &failure),
            "index");
    moekit_adamw adamw = moekit_default_adamw();
    adamw.beta2 = 1;
    REFUSED(moekit_mlp_step(mlp, workspace, &adamw, &failure), "beta2 is 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(equals_the_dense_form),
        TEST(gelu_is_exact),
        TEST(bits_depend_on_no_threads_or_tape),
        TEST(gradients_add_up_over_tapes),
        TEST(an_idle_expert_gets_zeros),
        TEST(a_token_that_is_not_finite_stays_alone),
        TEST(backward_needs_its_forward),
        TEST(refuses_what_makes_no_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
