/* From tokens to experts and back. */
#include "experts/permute.h"

#include "base/vectors.h"
#include "options/workspace.h"

static moekit_status check_requests(int64_t tokens, int64_t top_k, moekit_error *error) {
    MK_TRY(mk_check_tokens(tokens, error));
    return mk_check_range("the number of slots", top_k, 0, MOEKIT_MAX_TOP_K, error);
}

moekit_status mk_check_ids(const int32_t *ids, int64_t tokens, int64_t top_k, int64_t experts,
                           moekit_error *error) {
    MK_TRY(check_requests(tokens, top_k, error));
    MK_REQUIRE_IF(tokens * top_k, ids, error);
    for (int64_t i = 0; i < tokens * top_k; i++)
        if (ids[i] < -1 || ids[i] >= experts)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "token %" PRId64 " asks for expert %d in slot %" PRId64
                           ", but there are %" PRId64 " experts",
                           i / top_k, ids[i], i % top_k, experts);
    return MOEKIT_OK;
}

void mk_sort(const int32_t *ids, int64_t count, int64_t experts, int64_t *offsets,
             int64_t *requests) {
    memset(offsets, 0, (experts + 1) * sizeof *offsets);
    for (int64_t i = 0; i < count; i++)
        if (ids[i] >= 0) offsets[ids[i]]++;
    for (int64_t e = 1; e <= experts; e++) offsets[e] += offsets[e - 1];
    /* Filling from the back moves each offset from its expert's end to its start. */
    for (int64_t i = count - 1; i >= 0; i--)
        if (ids[i] >= 0) requests[--offsets[ids[i]]] = i;
}

moekit_status moekit_sort(const int32_t *ids, int64_t tokens, int64_t top_k, int64_t experts,
                          int64_t *offsets, int64_t *requests, int64_t *positions,
                          moekit_error *error) {
    MK_TRY(mk_check_range("the number of experts", experts, 1, MOEKIT_MAX_EXPERTS, error));
    MK_TRY(mk_check_ids(ids, tokens, top_k, experts, error));
    MK_REQUIRE(offsets, error);
    MK_REQUIRE_IF(tokens * top_k, requests, error);
    mk_sort(ids, tokens * top_k, experts, offsets, requests);
    if (!positions || tokens * top_k == 0) return MOEKIT_OK;
    for (int64_t i = 0; i < tokens * top_k; i++) positions[i] = -1;
    for (int64_t i = 0; i < offsets[experts]; i++) positions[requests[i]] = i;
    return MOEKIT_OK;
}

moekit_status mk_check_combination(const struct mk_combination *combination, moekit_error *error) {
    const float *rows = combination->rows;
    const int64_t *positions = combination->positions;
    const float *weights = combination->weights;
    MK_TRY(check_requests(combination->tokens, combination->top_k, error));
    MK_TRY(mk_check_range("the width", combination->columns, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_range("row_count", combination->row_count, 0, INT64_MAX, error));
    int64_t count = combination->tokens * combination->top_k;
    MK_REQUIRE_IF(combination->row_count, rows, error);
    MK_REQUIRE_IF(count, positions, error);
    MK_REQUIRE_IF(count, weights, error);
    for (int64_t i = 0; i < count; i++)
        MK_TRY(mk_check_range("a position", positions[i], -1, combination->row_count - 1, error));
    return MOEKIT_OK;
}

void mk_combine_token(const struct mk_combination *combination, int64_t token, float *restrict y) {
    int64_t columns = combination->columns;
    int64_t first = token * combination->top_k;
    const int64_t *positions = combination->positions;
    int64_t order[MOEKIT_MAX_TOP_K];
    int64_t count = 0;
    for (int64_t request = first; request < first + combination->top_k; request++) {
        if (positions[request] < 0) continue;
        int64_t place = count++;
        for (; place > 0 && positions[order[place - 1]] > positions[request]; place--)
            order[place] = order[place - 1];
        order[place] = request;
    }
    memset(y, 0, columns * sizeof *y);
    for (int64_t k = 0; k < count; k++)
        mk_add_scaled(y, combination->weights[order[k]],
                      combination->rows + positions[order[k]] * columns, columns);
}

moekit_status moekit_combine(const float *rows, int64_t row_count, int64_t columns,
                             const int64_t *positions, const float *weights, int64_t tokens,
                             int64_t top_k, float *y, moekit_error *error) {
    struct mk_combination combination = {rows,    row_count, columns, positions,
                                         weights, tokens,    top_k};
    MK_TRY(mk_check_combination(&combination, error));
    MK_REQUIRE_IF(tokens, y, error);
    for (int64_t t = 0; t < tokens; t++) mk_combine_token(&combination, t, y + t * columns);
    return MOEKIT_OK;
}
