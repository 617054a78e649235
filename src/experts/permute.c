/* Sorts requests by expert, and combines the experts' outputs back into tokens. vLLM calls these
 * permute and unpermute. */
#include "experts/permute.h"

#include "base/vectors.h"

static moekit_status check_requests(int64_t tokens, int64_t top_k, moekit_error *error) {
    MK_TRY(mk_check_tokens(tokens, error));
    return mk_check_range("the number of top_k slots", top_k, 0, MOEKIT_MAX_TOP_K, error);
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

/* Lists the indices of the keys that are not -1, by ascending key and then by index. Counting the
 * keys that come before each one takes no branch that the CPU could mispredict. */
static int64_t order_by_key(const int64_t *keys, int64_t count, int64_t *order) {
    memset(order, 0,
           count * sizeof *order); /* static analysis cannot see that no place is missed */
    int64_t listed = 0;
    for (int64_t i = 0; i < count; i++) {
        if (keys[i] < 0) continue;
        int64_t place = 0;
        for (int64_t j = 0; j < count; j++)
            place += (uint64_t)keys[j] < (uint64_t)keys[i] + (j < i); /* as unsigned, -1 is last */
        order[place] = i;
        listed++;
    }
    return listed;
}

int64_t mk_sort_short(const int32_t *ids, int64_t count, int64_t *requests) {
    int64_t keys[MOEKIT_MAX_TOP_K];
    for (int64_t i = 0; i < count; i++) keys[i] = ids[i];
    return order_by_key(keys, count, requests);
}

int64_t mk_segment_end(const int64_t *offsets, int64_t experts, int64_t begin, int64_t capacity) {
    int64_t end = begin;
    for (int64_t e = 1; e <= experts && offsets[e] <= begin + capacity; e++) end = offsets[e];
    return end > begin ? end : begin + capacity;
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
    MK_TRY(mk_check_range("the number of columns", combination->columns, 1, MOEKIT_MAX_DIMENSION,
                          error));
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
    int64_t top_k = combination->top_k;
    memset(y, 0, columns * sizeof *y);
    if (!top_k) return;
    const int64_t *positions = combination->positions + token * top_k;
    const float *weights = combination->weights + token * top_k;
    int64_t slots[MOEKIT_MAX_TOP_K];
    int64_t count = order_by_key(positions, top_k, slots);
    for (int64_t k = 0; k < count; k++)
        mk_add_scaled(y, weights[slots[k]], combination->rows + positions[slots[k]] * columns,
                      columns);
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
