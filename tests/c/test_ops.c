#include "difference.h"
#include "support.h"
#include <moekit/ops.h>

static void rms_norm_sums_in_double(void **state) {
    float x[] = {3e20F, -4e20F, 0, 0};
    float weight[] = {1, 2};
    OK(moekit_rms_norm(x, 2, 2, weight, 2, 1e-5F, x, &failure));
    check_rows("norm", x, (float[]){0.6F * sqrtf(2), -1.6F * sqrtf(2), 0, 0}, 2, 2, 1e-6);
    REFUSED(moekit_rms_norm(x, 1, 4, weight, 2, 0, x, &failure), "number of weights is 2");
    REFUSED(moekit_rms_norm(x, 2, 2, weight, 2, -1, x, &failure), "epsilon");
    REFUSED(moekit_rms_norm(x, 2, 2, weight, 2, NAN, x, &failure), "epsilon");
}

static void rope_turns_pairs_and_keeps_the_rest(void **state) {
    float x[] = {1, 0, 0, 2, 7, 1, 0, 0, 2, 7};
    float want[] = {cosf(3), -2 * sinf(0.3F), sinf(3), 2 * cosf(0.3F), 7};
    OK(moekit_rope(x, 2, 5, 4, 3, 100, x, &failure));
    check_rows("first row", x, want, 1, 5, 1e-6);
    check_rows("second row", x + 5, want, 1, 5, 1e-6);
    REFUSED(moekit_rope(x, 1, 5, 3, 0, 100, x, &failure), "odd");
    REFUSED(moekit_rope(x, 1, 5, 6, 0, 100, x, &failure), "rotary");
    REFUSED(moekit_rope(x, 1, 5, 4, -1, 100, x, &failure), "position");
    REFUSED(moekit_rope(x, 1, 5, 4, 0, 0, x, &failure), "theta");
    REFUSED(moekit_rope(x, 1, 5, 4, 0, INFINITY, x, &failure), "theta");
}

static float *dsa_scores(moekit_options options, const moekit_dsa_query *query, const float *keys,
                         int64_t count) {
    float *scores = TAKE(float, count);
    OK(moekit_dsa_scores(&options, workspace, query, keys, count, query->width, scores, &failure));
    return scores;
}

static void dsa_scores_match_the_reference(void **state) {
    static const int64_t shapes[][3] = {{1, 1, 9}, {5, 19, 49}, {32, 128, 200}, {35, 64, 97}};
    for (int i = 0; i < MK_COUNT(shapes); i++) {
        int64_t heads = shapes[i][0];
        int64_t width = shapes[i][1];
        int64_t count = shapes[i][2];
        moekit_dsa_query query = {sizeof query, random_floats(heads * width, 1), heads,
                                  width,        random_floats(heads, 1),         heads};
        float *keys = random_floats(count * width, 1);
        float *want =
            dsa_scores(options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL), &query, keys, count);
        for (int isa = 0; moekit_isa_name(isa); isa++) {
            float *got = dsa_scores(options_with(MOEKIT_PRECISION_FAST, 1, moekit_isa_name(isa)),
                                    &query, keys, count);
            check_rows("scores", got, want, 1, count, 1e-6);
            assert_memory_equal(
                got,
                dsa_scores(options_with(MOEKIT_PRECISION_FAST, 3, moekit_isa_name(isa)), &query,
                           keys, count),
                count * sizeof(float));
        }
    }
    moekit_dsa_query query = {
        sizeof query, (float[]){1, 1, 1, 1, -1, 0, 0, 0}, 2, 4, (float[]){3, 5}, 2};
    float key[] = {1, 2, 3, 4};
    float score = 0;
    check_rows("one key", dsa_scores(moekit_default_options(), &query, key, 1),
               (float[]){15 / sqrtf(2)}, 1, 1, 1e-6);
    REFUSED(moekit_dsa_scores(NULL, workspace, &query, key, 1, 3, &score, &failure), "keys' width");
    key[2] = NAN;
    REFUSED(moekit_dsa_scores(NULL, workspace, &query, key, 1, 4, &score, &failure),
            "key 0 is not finite");
    query.head_weights = key + 1;
    REFUSED(moekit_dsa_scores(NULL, workspace, &query, key, 1, 4, &score, &failure),
            "head weight 1");
    query.head_weight_count = 1;
    REFUSED(moekit_dsa_scores(NULL, workspace, &query, key, 1, 4, &score, &failure),
            "number of head weights");
}

static int falling(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static void check_selection(const float *scores, int64_t count, int64_t keep) {
    float *sorted = memcpy(TAKE(float, count), scores, count * sizeof(float));
    qsort(sorted, count, sizeof *sorted, falling);
    int64_t *selected = TAKE(int64_t, keep);
    float threshold = 0;
    OK(moekit_dsa_select(scores, count, keep, selected, &threshold, &failure));
    assert_true(threshold == sorted[keep - 1]);
    int64_t listed = 0;
    for (int64_t i = 0; i < count; i++)
        if (scores[i] > threshold) assert_int_equal(selected[listed++], i);
    for (int64_t i = 0; listed < keep; i++)
        if (scores[i] == threshold) assert_int_equal(selected[listed++], i);
}

static void dsa_selection_matches_a_sort(void **state) {
    static const float few[] = {0.0F, -0.0F, 1e-45F, -1e-45F, 1, 1.0000001F, -3e38F, 3e38F};
    for (int64_t count = 1; count < 300; count++) {
        float *scores = random_floats(count, 1);
        for (int64_t i = 0; count % 2 && i < count; i++) scores[i] = few[mk_random_bits(&seed) % 8];
        check_selection(scores, count, 1 + (int64_t)(mk_random_bits(&seed) % count));
    }
    check_selection(random_floats(100000, 1), 100000, 2048);
    int64_t selected[2];
    OK(moekit_dsa_select(few, 2, 0, NULL, NULL, &failure));
    REFUSED(moekit_dsa_select(few, 1, 2, selected, NULL, &failure), "keep");
    REFUSED(moekit_dsa_select((float[]){1, NAN}, 2, 1, selected, NULL, &failure), "score 1");
}

static float *apply(const moekit_matrix *matrix, moekit_options options, const float *x,
                    int64_t tokens) {
    moekit_linear *linear = NULL;
    OK(moekit_linear_create(matrix, &options, &linear, &failure));
    float *y = TAKE(float, tokens * matrix->rows);
    OK(moekit_linear_apply(linear, workspace, x, tokens, matrix->columns, y, &failure));
    REFUSED(moekit_linear_apply(linear, workspace, x, 1, matrix->columns + 1, y, &failure),
            "width");
    moekit_linear_free(linear);
    return y;
}

static void a_single_matrix_dequantises_and_multiplies(void **state) {
    uint8_t nibbles[] = {0x9F, 0x00, 0x87, 0x0A};
    float scales[] = {0.5F, 2, 1, 3};
    moekit_matrix matrix = moekit_dense_matrix(MOEKIT_UINT4, 2, 3, nibbles);
    matrix.scales.data = scales;
    matrix.group_columns = 2;
    float weights[6];
    OK(moekit_dequantize(&matrix, weights, 6, &failure));
    assert_memory_equal(weights, ((float[]){3.5F, 0.5F, -16, -1, 0, 6}), sizeof weights);
    float *y = apply(&matrix, options_with(MOEKIT_PRECISION_F32, 2, NULL), (float[]){1, 2, 3}, 1);
    check_rows("product", y, (float[]){-43.5F, 17}, 1, 2, 1e-6);
    REFUSED(moekit_dequantize(&matrix, weights, 5, &failure), "count");
    matrix.divisor.data = (float[]){0};
    REFUSED(moekit_dequantize(&matrix, weights, 6, &failure), "divisor [0, 0] is 0");
    scales[3] = INFINITY;
    REFUSED(moekit_dequantize(&matrix, weights, 6, &failure), "scale [1, 1]");
}

static void a_single_matrix_passes_gradients_back(void **state) {
    float weights[] = {1, 2, 3, -4, 5, 0.5F};
    moekit_matrix matrix = moekit_dense_matrix(MOEKIT_F32, 2, 3, weights);
    for (int precision = MOEKIT_PRECISION_FAST; precision <= MOEKIT_PRECISION_REFERENCE;
         precision++) {
        moekit_options options = options_with(precision, 2, NULL);
        moekit_linear *linear;
        OK(moekit_linear_create(&matrix, &options, &linear, &failure));
        float dy[] = {1, 0, 2, -1};
        float dx[6];
        OK(moekit_linear_backward(linear, workspace, dy, 2, 2, dx, &failure));
        check_rows("dx", dx, (float[]){1, 2, 3, 6, -1, 5.5F}, 2, 3, 1e-6);
        REFUSED(moekit_linear_backward(linear, workspace, dy, 1, 3, dx, &failure), "dy's width");
        moekit_linear_free(linear);
    }
}

static void an_fp8_nan_reaches_its_row_only(void **state) {
    moekit_matrix *matrix = matrix_of("fp8-block", 3, 200);
    ((uint8_t *)matrix->weights.data)[200 + 150] = 0xFF;
    for (int i = 0; moekit_isa_name(i / 2); i++) {
        moekit_precision precision = i % 2 ? MOEKIT_PRECISION_BF16 : MOEKIT_PRECISION_FAST;
        float *y = apply(matrix, options_with(precision, 1, moekit_isa_name(i / 2)),
                         random_floats(200, 1), 1);
        assert_true(isfinite(y[0]) && !isfinite(y[1]) && isfinite(y[2]));
    }
}

/* On bell-shaped weights, rounding to 8 bits costs about 0.5% and to 4 bits about 7%. */
static void quantising_at_load_costs_what_its_bits_allow(void **state) {
    static const double bounds[][2] = {
        [MOEKIT_QUANTIZE_INT8] = {0.002, 0.007}, [MOEKIT_QUANTIZE_INT4] = {0.04, 0.085}};
    static const float sizes[] = {1e-4F, 0.02F, 1e4F};
    const int64_t rows = 64;
    const int64_t columns = 300;
    for (int i = 0; i < 2 * MK_COUNT(sizes); i++) {
        float *weights = random_floats(rows * columns, sizes[i / 2]);
        memset(weights, 0, 40 * sizeof(float));
        moekit_matrix matrix = moekit_dense_matrix(MOEKIT_F32, rows, columns, weights);
        float *x = random_floats(20 * columns, 1);
        moekit_options options = options_with(MOEKIT_PRECISION_F32, 1, NULL);
        float *want = apply(&matrix, options, x, 20);
        options.quantize = MOEKIT_QUANTIZE_INT8 + i % 2;
        double error = relative_error(apply(&matrix, options, x, 20), want, 20 * rows);
        if (!(error > bounds[options.quantize][0] && error < bounds[options.quantize][1]))
            STOP("weights near %g are off by %g", sizes[i / 2], error);
        weights[columns + 7] = i % 3 ? NAN : INFINITY;
        float *y = apply(&matrix, options, x, 1);
        assert_true(isfinite(y[0]) && !isfinite(y[1]));
    }
    const moekit_matrix *narrow = matrix_of("Q4_0", 16, 64);
    float *x = random_floats(64, 1);
    moekit_options options = moekit_default_options();
    float *want = apply(narrow, options, x, 1);
    options.quantize = MOEKIT_QUANTIZE_INT4;
    assert_memory_equal(apply(narrow, options, x, 1), want, 16 * sizeof(float));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(rms_norm_sums_in_double),
        TEST(rope_turns_pairs_and_keeps_the_rest),
        TEST(dsa_scores_match_the_reference),
        TEST(dsa_selection_matches_a_sort),
        TEST(a_single_matrix_dequantises_and_multiplies),
        TEST(a_single_matrix_passes_gradients_back),
        TEST(an_fp8_nan_reaches_its_row_only),
        TEST(quantising_at_load_costs_what_its_bits_allow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
