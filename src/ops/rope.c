#include "base/numbers.h"
#include "options/workspace.h"
#include <moekit/ops.h>

moekit_status moekit_rope(const float *x, int64_t rows, int64_t head_dim, int64_t rotary,
                          int64_t position, float theta, float *out, moekit_error *error) {
    MK_TRY(mk_check_tokens(rows, error));
    MK_TRY(mk_check_range("head_dim", head_dim, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_range("rotary", rotary, 0, mk_min(head_dim, MOEKIT_MAX_ROTARY), error));
    MK_TRY(mk_check_range("the position", position, 0, INT64_MAX, error));
    if (rotary % 2)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "rotary is %" PRId64 ", which is odd", rotary);
    if (!isfinite(theta) || theta <= 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "theta is %g, but must be finite and above 0",
                       theta);
    MK_REQUIRE_IF(rows, x, error);
    MK_REQUIRE_IF(rows, out, error);

    int64_t pairs = rotary / 2;
    float cosines[MOEKIT_MAX_ROTARY / 2];
    float sines[MOEKIT_MAX_ROTARY / 2];
    for (int64_t p = 0; p < pairs; p++) {
        float angle = (float)position * powf(theta, (float)(-2 * p) / (float)rotary);
        cosines[p] = cosf(angle);
        sines[p] = sinf(angle);
    }
    for (int64_t at = 0; at < rows * head_dim; at += head_dim) {
        float turned[MOEKIT_MAX_ROTARY];
        for (int64_t p = 0; p < pairs; p++) {
            float a = x[at + 2 * p];
            float b = x[at + 2 * p + 1];
            turned[p] = a * cosines[p] - b * sines[p];
            turned[pairs + p] = b * cosines[p] + a * sines[p];
        }
        memcpy(out + at, turned, rotary * sizeof(float));
        memmove(out + at + rotary, x + at + rotary, (head_dim - rotary) * sizeof(float));
    }
    return MOEKIT_OK;
}
