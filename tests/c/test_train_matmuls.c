/* Training's matmuls and its activation derivative, on every instruction set. */
#include "matmul/strided_gemm.h"

#include "store/reader.h"
#include "store/store.h"
#include "support.h"

static struct mk_settings engine_with(moekit_precision precision, int64_t threads,
                                      const char *isa) {
    struct mk_settings settings;
    moekit_options options = options_with(precision, threads, isa);
    OK(mk_settings_init(&settings, &options, &failure));
    return settings;
}

/* Runs a GEMM on a copy of its c, which extends over `floats` floats. */
static float *result_of(struct mk_gemm gemm, int64_t floats, struct mk_settings settings) {
    gemm.c = memcpy(TAKE(float, floats), gemm.c, floats * sizeof(float));
    OK(mk_gemms(&settings, workspace, &gemm, 1, &failure));
    return gemm.c;
}

/* `same` is the same GEMM in a form that the reference takes. */
static void check_gemm(const char *what, struct mk_gemm gemm, struct mk_gemm same) {
    int64_t floats =
        (gemm.rows - 1) * gemm.c_stride + (gemm.columns - 1) * gemm.c_column_stride + 1;
    gemm.c = same.c = random_floats(floats, 1);
    float *want = result_of(same, floats, engine_with(MOEKIT_PRECISION_REFERENCE, 2, NULL));
    for (int64_t i = 0; moekit_isa_name(i); i++) {
        const char *isa = moekit_isa_name(i);
        float *got = result_of(gemm, floats, engine_with(MOEKIT_PRECISION_F32, 1, isa));
        check_rows(what, got, want, 1, floats, 3e-6);
        assert_memory_equal(result_of(gemm, floats, engine_with(MOEKIT_PRECISION_F32, 5, isa)), got,
                            floats * sizeof(float));
    }
}

static void the_reference_gives_known_results(void **state) {
    struct mk_linear_shape shape = {.tokens = 2, .outputs = 3, .inputs = 2};
    const float x[] = {1, 2, 3, 4};
    const float w[] = {1, 0, 2, 1, 0, -1};
    const float bias[] = {10, 20, 30};
    const float dy[] = {1, 2, 3, 0, 1, -1};
    float got[19];
    struct mk_gemm gemms[] = {mk_gemm_forward(shape, x, w, bias, got),
                              mk_gemm_input_gradient(shape, dy, w, got + 6),
                              mk_gemm_weight_gradient(shape, dy, x, got + 10),
                              mk_gemm_bias_gradient(shape, dy, got + 16)};
    const float want[] = {11, 24, 28, 13, 30, 26, 5, -1, 2, 2, 1, 2, 5, 8, 0, 2, 1, 3, 2};
    struct mk_settings settings = engine_with(MOEKIT_PRECISION_REFERENCE, 2, NULL);
    OK(mk_gemms(&settings, workspace, gemms, MK_COUNT(gemms), &failure));
    assert_memory_equal(got, want, sizeof want);
}

static void all_forms_match_the_reference(void **state) {
    static const struct mk_linear_shape shapes[] = {{1, 9, 7},     {2, 16, 16},   {3, 17, 35},
                                                    {4, 48, 32},   {5, 33, 258},  {13, 290, 70},
                                                    {64, 50, 530}, {150, 20, 48}, {300, 49, 160}};
    for (int i = 0; i < MK_COUNT(shapes); i++) {
        struct mk_linear_shape s = shapes[i];
        float *x = random_floats(s.tokens * s.inputs, 1);
        float *w = random_floats(s.outputs * s.inputs, 1);
        float *dy = random_floats(s.tokens * s.outputs, 1);
        struct mk_gemm gemms[] = {mk_gemm_forward(s, x, w, random_floats(s.outputs, 1), NULL),
                                  mk_gemm_input_gradient(s, dy, w, NULL),
                                  mk_gemm_weight_gradient(s, dy, x, NULL),
                                  mk_gemm_bias_gradient(s, dy, NULL)};
        for (int j = 0; j < 3 * MK_COUNT(gemms); j++) {
            struct mk_gemm gemm = gemms[j / 3];
            gemm.add = (i + j) % 2;
            gemm.c_column_stride = j % 3 == 2 ? 2 : 1;
            gemm.c_stride *= gemm.c_column_stride;
            check_gemm("a product of floats", gemm, gemm);
        }
    }
}

static void no_tokens_give_a_zero_gradient(void **state) {
    for (int64_t inputs = 31; inputs <= 32; inputs++) {
        struct mk_gemm gemm =
            mk_gemm_weight_gradient((struct mk_linear_shape){0, 50, inputs}, NULL, NULL, NULL);
        gemm.c = random_floats(50 * inputs, 1);
        struct mk_settings settings = engine_with(MOEKIT_PRECISION_F32, 2, NULL);
        int64_t bytes = 50 * inputs * (int64_t)sizeof(float);
        assert_memory_equal(result_of(gemm, 50 * inputs, settings), take(bytes), bytes);
        gemm.add = true;
        assert_memory_equal(result_of(gemm, 50 * inputs, settings), gemm.c, bytes);
    }
}

static void weights_are_read_in_any_float_format_and_at_any_stride(void **state) {
    enum { DEPTH = 70, COLUMNS = 37 };
    static const char *const names[] = {"F32", "F16", "BF16"};
    static const int strides[][2] = {{COLUMNS, 1}, {1, DEPTH}, {2 * COLUMNS, 2}, {2, 2 * DEPTH}};
    for (int i = 0; i < MK_COUNT(names) * MK_COUNT(strides); i++) {
        moekit_strided_view numbers = matrix_of(names[i % 3], 2 * (int64_t)DEPTH, COLUMNS)->weights;
        int64_t bytes = mk_number_bytes(numbers.format);
        int64_t span = bytes * 2 * DEPTH * COLUMNS;
        struct mk_gemm gemm =
            mk_gemm_input_gradient((struct mk_linear_shape){7, DEPTH, COLUMNS},
                                   random_floats(7 * (int64_t)DEPTH, 1), NULL, NULL);
        gemm.b = (moekit_strided_view){memcpy((char *)take(span + 1) + 1, numbers.data, span),
                                       numbers.format, strides[i / 3][0] * bytes,
                                       strides[i / 3][1] * bytes};
        gemm.bias = gemm.b;
        check_gemm(names[i % 3], gemm, gemm);
    }
}

static void release_store(void *store) { mk_store_free(store); }

static void check_packed(const struct recipe *recipe, int64_t rows, int64_t columns) {
    static const float factor = 0.75F;
    moekit_matrix matrix = *matrix_from(recipe, rows, columns);
    matrix.factor = (moekit_strided_view){.data = &factor};
    struct mk_store *store = at_end(TAKE(struct mk_store, 1), release_store);
    OK(mk_store_create(store, 1, &failure));
    OK(mk_source_from_matrix(&store->weights->source, &matrix, &failure));
    store->weights->source.indexed = true;
    OK(mk_store_reserve(store, 0, &failure));
    OK(mk_weights_load(store->weights, &failure));
    float *decoded = TAKE(float, rows *columns);
    OK(mk_read_floats(&store->weights->source, decoded, &failure));
    struct mk_gemm same = mk_gemm_input_gradient((struct mk_linear_shape){7, rows, columns},
                                                 random_floats(7 * rows, 1), decoded, NULL);
    same.add = rows % 16;
    struct mk_gemm gemm = same;
    gemm.b = (moekit_strided_view){0};
    gemm.packed = &store->weights->packed;
    check_gemm(recipe->name, gemm, same);
}

static void every_format_multiplies_transposed(void **state) {
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) check_packed(&recipe, 136, 768);
}

/* Groups that straddle the blocks of columns, need padding or are scattered. */
static void awkward_groups_multiply_transposed(void **state) {
    static const int64_t groups[] = {7, 48, 96, 100, 0};
    for (int i = 0; i < 2 * MK_COUNT(groups); i++) {
        struct recipe recipe = {"awkward groups", MOEKIT_UINT4, MOEKIT_F32,        3,
                                groups[i / 2],    MINIMUMS,     .scattered = i % 2};
        check_packed(&recipe, 32, 555);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_reference_gives_known_results),
        TEST(all_forms_match_the_reference),
        TEST(no_tokens_give_a_zero_gradient),
        TEST(weights_are_read_in_any_float_format_and_at_any_stride),
        TEST(every_format_multiplies_transposed),
        TEST(awkward_groups_multiply_transposed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
