/* The definition of the experts: scalar loops in double over decoded weights. It uses neither the
 * compute layout nor a kernel, so that both can be tested against it. */
#include "layer/reference.h"

#include "base/threads.h"
#include "layer/pass.h"
#include "store/reader.h"
#include <stdlib.h>

struct product {
    const struct mk_weights *weights;
    const float *x;
    int64_t tokens;
    float *y;
};

static moekit_status multiply_rows(const struct product *p, struct mk_range rows,
                                   struct mk_reader *reader, float *decoded, moekit_error *error) {
    const moekit_matrix *matrix = &p->weights->source.matrix;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        MK_TRY(mk_reader_decode(reader, row, decoded, error));
        for (int64_t t = 0; t < p->tokens; t++) {
            const float *x = p->x + t * matrix->columns;
            double sum = reader->bias ? reader->bias[row] : 0;
            for (int64_t i = 0; i < matrix->columns; i++) sum += (double)decoded[i] * x[i];
            p->y[t * matrix->rows + row] = (float)sum;
        }
    }
    return MOEKIT_OK;
}

static moekit_status multiply_range(const void *context, struct mk_range rows,
                                    moekit_error *error) {
    const struct product *p = context;
    float *decoded = malloc(p->weights->source.matrix.columns * sizeof *decoded);
    if (!decoded) return mk_fail_memory(error, "a decoded row");
    struct mk_reader reader;
    moekit_status status =
        mk_reader_open(&reader, &p->weights->source, p->weights->quantize, error);
    if (status == MOEKIT_OK) status = multiply_rows(p, rows, &reader, decoded, error);
    mk_reader_close(&reader);
    free(decoded);
    return status;
}

moekit_status mk_multiply_reference(const struct mk_weights *weights, int threads, const float *x,
                                    int64_t tokens, float *y, moekit_error *error) {
    return mk_parallel_try(threads, weights->source.matrix.rows, multiply_range,
                           &(struct product){weights, x, tokens, y}, error);
}

static double clamp(double value, double least, double most) {
    if (value < least) return least;
    return value > most ? most : value;
}

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h) {
    for (int64_t i = 0; i < count; i++) {
        double u = clamp(up[i], -gating->limit, gating->limit);
        if (gating->curve == MK_CURVE_RELU_SQUARED) {
            h[i] = u < 0 ? 0 : (float)(u * u);
            continue;
        }
        double g = clamp(gate[i], -INFINITY, gating->limit);
        double sigmoid = 1 / (1 + exp(-gating->slope * g));
        h[i] = (float)((gating->curve == MK_CURVE_SILU ? g : 1) * sigmoid * (u + gating->shift));
    }
}

struct scratch {
    float *rows;      /* [batch, hidden]: a batch's inputs, then its outputs */
    float *gate, *up; /* [batch, width] */
    double *totals;   /* [sums, hidden] */
};

static void *take_scratch(const struct mk_pass *pass, struct mk_arena *arena) {
    const moekit_layer_info *info = &pass->layer->info;
    int64_t width = mk_max(info->width, info->shared_width);
    struct scratch *placed = MK_TAKE(arena, struct scratch, 1);
    struct scratch s;
    s.rows = MK_TAKE(arena, float, info->hidden *MK_MAX_TOKENS);
    s.gate = MK_TAKE(arena, float, width *MK_MAX_TOKENS);
    s.up = MK_TAKE(arena, float, width *MK_MAX_TOKENS);
    s.totals = MK_TAKE(arena, double, mk_sum_count(pass, pass->capacity) * info->hidden);
    if (placed) *placed = s;
    return placed;
}

static moekit_status project(const struct mk_pass *pass, const struct mk_batch *batch,
                             moekit_projection projection, const float *x, float *y,
                             moekit_error *error) {
    const struct mk_weights *weights = mk_expert_weights(pass->layer, batch->expert, projection);
    if (!mk_source_exists(&weights->source)) return MOEKIT_OK;
    return mk_multiply_reference(weights, pass->threads, x, batch->count, y, error);
}

static const void *input_of(const struct mk_pass *pass, int64_t token) {
    int64_t guest = token - mk_own_tokens(pass);
    return guest < 0 ? pass->x + token * pass->layer->info.hidden : pass->partial->guests[guest];
}

static moekit_status add_batch(const struct mk_pass *pass, const struct mk_batch *batch,
                               moekit_error *error) {
    const struct scratch *s = pass->scratch;
    const struct mk_expert_class *class = &pass->layer->classes[mk_batch_class(pass, batch)];
    const int32_t *tokens = pass->sorted_tokens + batch->first;
    int64_t hidden = pass->layer->info.hidden;
    for (int64_t t = 0; t < batch->count; t++)
        memcpy(s->rows + t * hidden, input_of(pass, tokens[t]), hidden * sizeof(float));
    MK_TRY(project(pass, batch, MOEKIT_GATE, s->rows, s->gate, error));
    MK_TRY(project(pass, batch, MOEKIT_UP, s->rows, s->up, error));
    mk_activate_reference(&class->gating, s->gate, s->up, batch->count * class->width, s->up);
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
        float start = partial ? 0 : mk_starting_sum(pass->x + row * hidden, hidden);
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
