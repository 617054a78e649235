#include "ops/norm.h"

#include "base/vectors.h"
#include "options/workspace.h"
#include <moekit/ops.h>

void mk_rms_norm(const float *x, const float *weight, int64_t count, float epsilon, float *out) {
    float inverse = mk_inverse_rms(x, count, epsilon);
    for (int64_t i = 0; i < count; i++)
        out[i] = weight ? x[i] * inverse * weight[i] : x[i] * inverse;
}

moekit_status moekit_rms_norm(const float *x, int64_t rows, int64_t columns, const float *weight,
                              int64_t weight_count, float epsilon, float *out,
                              moekit_error *error) {
    MK_TRY(mk_check_tokens(rows, error));
    MK_TRY(mk_check_range("the width", columns, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_equal("the number of weights", weight_count, "the width", columns, error));
    MK_TRY(mk_check_not_negative("epsilon", epsilon, error));
    MK_REQUIRE(weight, error);
    MK_REQUIRE_IF(rows, x, error);
    MK_REQUIRE_IF(rows, out, error);
    for (int64_t at = 0; at < rows * columns; at += columns)
        mk_rms_norm(x + at, weight, columns, epsilon, out + at);
    return MOEKIT_OK;
}
