/* The definition of the experts: scalar loops in double over decoded weights. It uses neither the
 * compute layout nor a kernel, so that both can be tested against it. */
#include "kernels/reference.h"
#include "experts/pass.h"
#include "matmul/reference.h"

struct scratch {
    float *rows;      /* [batch, hidden]: a batch's inputs, then its outputs */
    float *gate, *up; /* [batch, intermediate_size] */
    double *totals;   /* [sums, hidden] */
};

static void *take_scratch(const struct mk_pass *pass, struct mk_arena *arena) {
    const moekit_layer_info *info = &pass->layer->info;
    int64_t intermediate_size = mk_max(info->intermediate_size, info->shared_intermediate_size);
    struct scratch *placed = MK_TAKE(arena, struct scratch, 1);
    struct scratch s;
    s.rows = MK_TAKE(arena, float, info->hidden *MK_MAX_TOKENS);
    s.gate = MK_TAKE(arena, float, intermediate_size *MK_MAX_TOKENS);
    s.up = MK_TAKE(arena, float, intermediate_size *MK_MAX_TOKENS);
    s.totals = MK_TAKE(arena, double, mk_sum_count(pass, pass->capacity) * info->hidden);
    if (placed) *placed = s;
    return placed;
}

static moekit_status project(const struct mk_pass *pass, const struct mk_batch *batch,
                             moekit_projection projection, const float *x, float *y,
                             moekit_error *error) {
    const struct mk_weights *weights = mk_expert_weights(pass->layer, batch->expert, projection);
    if (!mk_source_exists(&weights->source)) return MOEKIT_OK;
    return mk_matmul_reference(weights, pass->threads, x, batch->count, y, error);
}

static const void *input_of(const struct mk_pass *pass, int64_t token) {
    int64_t remote = token - mk_own_tokens(pass);
    return remote < 0 ? pass->x + token * pass->layer->info.hidden
                      : pass->partial->remote_tokens[remote];
}

static moekit_status add_batch(const struct mk_pass *pass, const struct mk_batch *batch,
                               moekit_error *error) {
    const struct scratch *s = pass->scratch;
    const struct mk_expert_kind *kind = &pass->layer->kinds[mk_batch_kind(pass, batch)];
    const int32_t *tokens = pass->sorted_tokens + batch->first;
    int64_t hidden = pass->layer->info.hidden;
    for (int64_t t = 0; t < batch->count; t++)
        memcpy(s->rows + t * hidden, input_of(pass, tokens[t]), hidden * sizeof(float));
    MK_TRY(project(pass, batch, MOEKIT_GATE, s->rows, s->gate, error));
    MK_TRY(project(pass, batch, MOEKIT_UP, s->rows, s->up, error));
    mk_activate_reference(&kind->gating, s->gate, s->up, batch->count * kind->intermediate_size,
                          s->up);
    MK_TRY(project(pass, batch, MOEKIT_DOWN, s->up, s->rows, error));
    for (int64_t t = 0; t < batch->count; t++)
        for (int64_t i = 0; i < hidden; i++)
            s->totals[pass->sorted_sums[batch->first + t] * hidden + i] +=
                (double)pass->sorted_weights[batch->first + t] * s->rows[t * hidden + i];
    return MOEKIT_OK;
}

static moekit_status run(const struct mk_pass *pass, moekit_error *error) {
    const struct scratch *s = pass->scratch;
    int64_t hidden = pass->layer->info.hidden;
    const struct mk_partial *partial = pass->partial;
    int64_t rows = mk_sum_count(pass, pass->tokens);
    for (int64_t row = 0; row < rows; row++) {
        float start = partial ? 0 : mk_initial_sum(pass->x + row * hidden, hidden);
        for (int64_t i = 0; i < hidden; i++) s->totals[row * hidden + i] = start;
    }
    for (int64_t i = 0; i < pass->batch_count; i++)
        MK_TRY(add_batch(pass, &pass->batches[i], error));
    for (int64_t row = 0; partial && row < rows; row++)
        memcpy(partial->sums[row].values, s->totals + row * hidden, hidden * sizeof(double));
    if (partial) return MOEKIT_OK;
    for (int64_t i = 0; i < rows * hidden; i++) pass->y[i] = (float)s->totals[i];
    mk_finish_sums(pass->layer, pass->y, rows * hidden);
    return MOEKIT_OK;
}

const struct mk_method mk_reference_method = {take_scratch, run};
