#include "base/numbers.h"
#include "options/workspace.h"
#include <moekit/ops.h>

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

/* Maps floats to integers with the same order. Adding 0 turns -0 into +0. */
static uint32_t order_of(float value) {
    uint32_t bits = mk_to_bits(value + 0.0F);
    return bits ^ (bits >> 31 ? UINT32_MAX : 1U << 31);
}

/* A radix select: finds the `keep`-th largest score digit by digit, in three counting passes. Also
 * counts the scores above it. */
static uint32_t find_threshold(const float *scores, int64_t count, int64_t keep, int64_t *above) {
    uint64_t prefix = 0;
    *above = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int64_t counts[DIGITS] = {0};
        for (int64_t i = 0; i < count; i++) {
            uint64_t digits = order_of(scores[i]) >> shift;
            if (digits >> DIGIT_BITS == prefix) counts[digits % DIGITS]++;
        }
        int digit = DIGITS - 1;
        for (; digit > 0 && *above + counts[digit] < keep; digit--) *above += counts[digit];
        prefix = prefix << DIGIT_BITS | (uint64_t)digit;
    }
    return (uint32_t)prefix;
}

moekit_status moekit_dsa_select(const float *scores, int64_t count, int64_t keep, int64_t *selected,
                                float *threshold, moekit_error *error) {
    MK_TRY(mk_check_tokens(count, error));
    MK_TRY(mk_check_range("keep", keep, 0, count, error));
    MK_REQUIRE_IF(count, scores, error);
    MK_REQUIRE_IF(keep, selected, error);
    MK_TRY(mk_check_finite("score", scores, count, error));
    if (threshold) *threshold = INFINITY;
    if (keep == 0) return MOEKIT_OK;
    int64_t next_equal = 0;
    int64_t next_above = 0;
    uint32_t least = find_threshold(scores, count, keep, &next_equal);
    for (int64_t i = 0; i < count; i++) {
        uint32_t order = order_of(scores[i]);
        if (order > least) selected[next_above++] = i;
        if (order == least && next_equal < keep) selected[next_equal++] = i;
    }
    if (threshold) *threshold = scores[selected[keep - 1]];
    return MOEKIT_OK;
}
