/* Packing by panel, and calibrated int4. tests/python/test_pack.py tests packed files. */
#include "base/random.h"
#include "base/sanitizer.h"
#include "format/format.h"
#include "format/panels/panels.h"
#include "format/quantize.h"
#include "format/split.h"
#include "store/store.h"
#include "support.h"

static void panels_have_the_bytes_of_rows(void **state) {
    enum { ROWS = 2 * MK_PANEL + 5, COLUMNS = 3 * MK_SUPERBLOCK };
#define FORMAT(format, packer) format,
    static const moekit_format formats[] = {MK_PANEL_PACKERS(FORMAT)};
    for (int f = 0; f < MK_COUNT(formats); f++) {
        moekit_format format = formats[f];
        int64_t stride = moekit_row_bytes(format, COLUMNS) + 3;
        int64_t stored_bytes = ROWS * stride - 3;
        uint8_t *stored = take(stored_bytes);
        for (int64_t i = 0; i < stored_bytes; i++) stored[i] = (uint8_t)mk_random_bits(&seed);
        moekit_matrix matrix = moekit_dense_matrix(format, ROWS, COLUMNS, stored);
        matrix.weights.row_stride = stride;
        struct mk_weights weights = {.threads = f % 3};
        OK(mk_source_from_matrix(&weights.source, &matrix, &failure));
        weights.source.indexed = true;
        int64_t bytes = mk_weights_place(&weights, 1, NULL);
        weights.buffer = memset(take(bytes), 0, bytes);
        OK(mk_weights_pack(&weights, 1, &(struct mk_file_window){0}, &failure));
        MK_UNPOISON(weights.buffer, bytes);
        assert_non_null(mk_panel_packer_for(&weights.source.matrix, &weights.packed));

        uint8_t *wanted = memset(take(bytes), 0, bytes);
        struct mk_packed by_rows = weights.packed;
        struct mk_packed_offsets offsets = mk_packed_offsets(&by_rows, weights.buffer);
        assert_true(mk_packed_offsets_fit(&by_rows, false, &offsets, bytes));
        mk_packed_attach(&by_rows, false, &offsets, wanted);
        struct mk_row row = {take(COLUMNS * sizeof(float)), take(COLUMNS), take(COLUMNS),
                             take(COLUMNS)};
        for (int64_t i = 0; i < ROWS; i++) {
            mk_split_row(&weights.source.matrix, &by_rows.layout, i, stored + i * stride, &row);
            if (by_rows.indexed)
                mk_pack_indexed_row(&by_rows, i, mk_format(format), stored + i * stride);
            else mk_pack_row(&by_rows, i, &row, NULL);
        }
        assert_memory_equal(weights.buffer, wanted, bytes);
    }
}

enum { WIDTH = 16 * MK_SUPERBLOCK };

static float *through_int4(const float *weights, const struct mk_importance *importance) {
    const struct mk_layout *layout =
        mk_quantized_layout(&mk_format(MOEKIT_F32)->layout, MOEKIT_QUANTIZE_INT4);
    struct mk_row row = {take(WIDTH), take(WIDTH), take(WIDTH), take(WIDTH)};
    float *decoded = TAKE(float, WIDTH);
    mk_quantize_row(layout, weights, importance, WIDTH, &row);
    mk_decode_row(layout, &row, NULL, WIDTH, decoded);
    return decoded;
}

static double weighted_error(const float *weights, const float *decoded, const float *importance) {
    double sum = 0;
    for (int i = 0; i < WIDTH; i++) sum += importance[i] * pow(weights[i] - decoded[i], 2);
    return sum;
}

static void calibration_lowers_the_weighted_error(void **state) {
    const float *weights = random_floats(WIDTH, 0.02F);
    static const struct { float spread, most; } cases[] = {{0, 0.97F}, {1, 0.8F}, {3, 0.3F}};
    for (int c = 0; c < MK_COUNT(cases); c++) {
        float *importance = random_floats(WIDTH, cases[c].spread);
        for (int i = 0; i < WIDTH; i++) importance[i] = expf(importance[i]);
        double ratio =
            weighted_error(weights,
                           through_int4(weights, &(struct mk_importance){.variances = importance}),
                           importance) /
            weighted_error(weights, through_int4(weights, NULL), importance);
        if (!(ratio < cases[c].most)) STOP("a spread of %g leaves %g", cases[c].spread, ratio);
    }
}

static void known_means_cancel_the_mean_error(void **state) {
    struct mk_importance known = {TAKE(float, WIDTH), random_floats(WIDTH, 0.5F),
                                  TAKE(float, WIDTH)};
    const struct mk_importance unknown = {.variances = known.variances};
    for (int i = 0; i < WIDTH; i++) known.variances[i] = 1;
    mk_importance_complete(&known, WIDTH);
    double spread[2] = {0};
    double shift[2] = {0};
    for (int row = 0; row < 16; row++) {
        const float *weights = random_floats(WIDTH, 1);
        for (int knows = 0; knows < 2; knows++) {
            const float *decoded = through_int4(weights, knows ? &known : &unknown);
            double sum = 0;
            for (int i = 0; i < WIDTH; i++) sum += known.means[i] * (decoded[i] - weights[i]);
            shift[knows] += sum * sum;
            spread[knows] += weighted_error(weights, decoded, known.variances);
        }
    }
    assert_true(shift[1] < 0.05 * shift[0]);
    assert_true(spread[1] < 1.02 * spread[0]);
}

static void calibration_takes_unusual_groups(void **state) {
    float *weights = random_floats(WIDTH, 1);
    float *importance = TAKE(float, WIDTH);
    for (int i = 0; i < WIDTH; i++) importance[i] = i % 32 == 5 ? 1e30F : (float)(i % 3 == 0);
    for (int i = 0; i < 32; i++) {
        weights[i] = 0;
        weights[32 + i] = 2;
        weights[64 + i] = -2;
        weights[96 + i] = fabsf(weights[96 + i]) + 1;
        importance[128 + i] = 0;
    }
    weights[WIDTH - 1] = NAN;
    weights[WIDTH - 1 - MK_SUPERBLOCK] = INFINITY;
    const float *decoded = through_int4(weights, &(struct mk_importance){.variances = importance});
    for (int i = 0; i < 32; i++) assert_true(decoded[i] == 0);
    check_rows("weights", decoded + 32, weights + 32, WIDTH / 32 - 17, 32, 0.2);
    assert_false(isfinite(decoded[WIDTH - 1]));
    assert_false(isfinite(decoded[WIDTH - 1 - MK_SUPERBLOCK]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(panels_have_the_bytes_of_rows),
        TEST(calibration_lowers_the_weighted_error),
        TEST(known_means_cancel_the_mean_error),
        TEST(calibration_takes_unusual_groups),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
