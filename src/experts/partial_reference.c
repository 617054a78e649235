/* A partial pass in reference precision. Each partial sum is handed to the reference as a token of
 * its own, so that the reference needs to know nothing of shards. */
#include "experts/partial.h"
#include "experts/reference.h"
#include <stdlib.h>

/* One row for each partial sum. */
struct rows {
    float *x;
    int32_t *ids;
    float *weights;
    double *sums;
};

static void spread_requests(const struct mk_partial *partial, int64_t width,
                            const struct rows *rows) {
    int64_t top_k = partial->own.top_k;
    for (int64_t i = 0; i < partial->sum_count * top_k; i++) rows->ids[i] = -1;
    for (int64_t token = 0; token < partial->own.tokens + partial->remote_count; token++) {
        int64_t remote = token - partial->own.tokens;
        const void *x =
            remote < 0 ? partial->own.x[MK_ROUTED] + token * width : partial->remote_tokens[remote];
        for (int64_t slot = 0; slot < top_k; slot++) {
            int64_t request = token * top_k + slot;
            if (partial->ids[request] < 0) continue;
            int64_t sum = partial->request_sums[request];
            memcpy(rows->x + sum * width, x, width * sizeof(float));
            rows->ids[sum * top_k + slot] = partial->ids[request];
            rows->weights[sum * top_k + slot] = partial->weights[request];
        }
    }
}

static moekit_status compute(const moekit_layer *layer, moekit_workspace *workspace,
                             const struct mk_partial *partial, const struct rows *rows,
                             moekit_error *error) {
    int64_t width = layer->kinds[MK_ROUTED].width;
    size_t row_bytes = width * sizeof(double);
    spread_requests(partial, width, rows);
    struct mk_experts_io routed = {partial->sum_count, partial->own.top_k, rows->ids, rows->weights,
                                   .x = {rows->x}};
    MK_TRY(mk_reference_add(layer, workspace, &routed, MK_ROUTED, rows->sums, error));
    for (int64_t sum = 0; sum < partial->sum_count; sum++)
        memcpy(partial->sums[sum].values, rows->sums + sum * width, row_bytes);
    if (!partial->own.shared || layer->wrapped) return MOEKIT_OK;

    /* The shared expert's output is always a sum of its own. */
    memset(rows->sums, 0, partial->own.tokens * row_bytes);
    MK_TRY(mk_reference_add(layer, workspace, &partial->own, MK_SHARED, rows->sums, error));
    for (int64_t t = 0; t < partial->own.tokens; t++)
        memcpy(partial->sums[partial->shared_sums[t]].values, rows->sums + t * width, row_bytes);
    return MOEKIT_OK;
}

moekit_status mk_partial_reference(const moekit_layer *layer, moekit_workspace *workspace,
                                   const struct mk_partial *partial, moekit_error *error) {
    if (layer->wrapped && partial->own.shared && partial->own.tokens) {
        struct mk_experts_io shared = partial->own;
        shared.y[MK_ROUTED] = NULL;
        MK_TRY(mk_reference_experts(layer, workspace, &shared, error));
    }
    if (!partial->sum_count) return MOEKIT_OK;
    int64_t values = partial->sum_count * layer->kinds[MK_ROUTED].width;
    int64_t requests = mk_max(1, partial->sum_count * partial->own.top_k);
    struct rows rows = {calloc(values, sizeof(float)), calloc(requests, sizeof(int32_t)),
                        calloc(requests, sizeof(float)), calloc(values, sizeof(double))};
    moekit_status status = rows.x && rows.ids && rows.weights && rows.sums
                               ? compute(layer, workspace, partial, &rows, error)
                               : mk_fail_memory(error, "the reference's partial sums");
    free(rows.x);
    free(rows.ids);
    free(rows.weights);
    free(rows.sums);
    return status;
}
