#include "train/waves.h"

#include "base/threads.h"
#include "base/vectors.h"

enum { WAVE_ROWS = 512, WAVE_FLOATS = 32 << 20, UNIT_COLUMNS = 64 };

/* An expert with more requests is cut into batches of this many, whose weight gradients add up. So
 * it may depend on nothing but the layer's shape. */
static int64_t most_rows(const moekit_layer *layer) {
    int64_t row_floats = 3 * layer->info.hidden + 4 * mk_widest_expert(layer);
    return mk_min(WAVE_ROWS, WAVE_FLOATS / row_floats);
}

void mk_waves_take(struct mk_waves *waves, const struct mk_record *record,
                   moekit_workspace *workspace, struct mk_arena *arena) {
    const moekit_layer *layer = record->layer;
    int64_t rows = mk_min(most_rows(layer), record->tokens * mk_max(record->slots, 1));
    *waves = (struct mk_waves){record, mk_workspace_threads(workspace, layer->engine.threads),
                               .capacity = rows};
    waves->products = mk_products_take(&layer->engine, workspace, arena);
    waves->claim = mk_layer_claim(layer, waves->threads);
    mk_claim_take(&waves->claim, layer->info.experts, arena);
    waves->rows = MK_TAKE(arena, struct mk_wave_row, rows);
    waves->batches = MK_TAKE(arena, struct mk_batch, rows);
    waves->x = MK_TAKE(arena, float, rows * layer->info.hidden);
    waves->out = MK_TAKE(arena, float, rows * layer->info.hidden);
    waves->h = MK_TAKE(arena, float, rows *mk_widest_expert(layer));
    for (int p = mk_first_projection(layer); p <= MOEKIT_UP; p++)
        waves->gate_up[p] = MK_TAKE(arena, float, rows *mk_widest_expert(layer));
}

struct run {
    struct mk_waves *waves;
    mk_wave_step *step;
    void *context;
    int64_t tokens;
};

static moekit_status end_wave(const struct run *run, moekit_error *error) {
    if (run->waves->row_count) MK_TRY(run->step(run->context, error));
    run->waves->row_count = run->waves->batch_count = 0;
    return MOEKIT_OK;
}

static moekit_status add_expert(const struct run *run, int64_t expert, moekit_error *error) {
    struct mk_waves *waves = run->waves;
    const struct mk_record *r = waves->record;
    int class = expert == r->layer->info.experts ? MK_SHARED : MK_ROUTED;
    int64_t base = class == MK_SHARED ? r->offsets[expert] : 0;
    int64_t end = r->offsets[expert + 1] - base;
    for (int64_t at = r->offsets[expert] - base; at < end;) {
        int64_t count = mk_min(waves->capacity, end - at);
        if (class != waves->class || waves->row_count + count > waves->capacity)
            MK_TRY(end_wave(run, error));
        if (!waves->row_count) waves->first = at;
        waves->class = class;
        waves->batches[waves->batch_count] = (struct mk_batch){expert, waves->row_count, count};
        for (; count > 0; count--, at++) {
            int64_t request = class == MK_SHARED ? at : r->requests[at];
            waves->rows[waves->row_count++] = (struct mk_wave_row){
                class == MK_SHARED ? at : request / r->slots, request, waves->batch_count};
        }
        waves->batch_count++;
    }
    return MOEKIT_OK;
}

static moekit_status run_ready(const struct mk_claim *claim, const void *context,
                               moekit_error *error) {
    for (int64_t i = claim->released; i < claim->ready; i++)
        MK_TRY(add_expert(context, claim->demands[i].expert, error));
    return end_wave(context, error);
}

static moekit_status run_all(void *context, moekit_error *error) {
    const struct run *run = context;
    struct mk_claim *claim = &run->waves->claim;
    if (run->waves->record->layer->engine.precision != MOEKIT_PRECISION_REFERENCE)
        return mk_claim_run(claim, run->tokens, run_ready, run, error);
    claim->ready = claim->count; /* nothing is packed */
    return run_ready(claim, run, error);
}

moekit_status mk_waves_run(struct mk_waves *waves, const bool wanted[MK_CLASSES], int64_t tokens,
                           mk_wave_step *step, void *context, moekit_error *error) {
    const struct mk_record *r = waves->record;
    struct mk_claim *claim = &waves->claim;
    int64_t experts = r->layer->info.experts;
    for (int32_t e = 0; e <= experts; e++) {
        int64_t count = mk_min(r->offsets[e + 1] - r->offsets[e], INT32_MAX);
        if (count && wanted[e == experts])
            claim->demands[claim->count++] = (struct mk_demand){e, (int32_t)count};
    }
    return mk_together(waves->threads, run_all, &(struct run){waves, step, context, tokens}, error);
}

struct move {
    const struct mk_waves *waves;
    const float *from, *weights;
    float *to;
};

static void gather_rows(const void *context, struct mk_range range) {
    const struct move *move = context;
    int64_t hidden = move->waves->record->layer->info.hidden;
    for (int64_t i = range.begin; i < range.end; i++)
        memcpy(move->to + i * hidden, move->from + move->waves->rows[i].token * hidden,
               hidden * sizeof(float));
}

void mk_wave_gather(const struct mk_waves *waves, const float *by_token, float *rows) {
    mk_parallel(waves->threads, waves->row_count, gather_rows,
                &(struct move){waves, by_token, NULL, rows});
}

moekit_status mk_wave_project(const struct mk_waves *waves, int first, int last,
                              const float *inputs, float *const *outputs, moekit_error *error) {
    for (int64_t i = 0; i < waves->batch_count; i++)
        for (int p = first; p <= last; p++) {
            struct mk_batch batch = waves->batches[i];
            struct mk_weights *weights = mk_expert_weights(waves->record->layer, batch.expert, p);
            const moekit_matrix *matrix = &weights->source.matrix;
            MK_TRY(mk_queue_output(waves->products, weights, inputs + batch.first * matrix->columns,
                                   batch.count, outputs[p - first] + batch.first * matrix->rows,
                                   error));
        }
    return mk_products_finish(waves->products, error);
}

static void combine_columns(const void *context, struct mk_range range) {
    const struct move *move = context;
    const struct mk_waves *waves = move->waves;
    int64_t hidden = waves->record->layer->info.hidden;
    int64_t first = range.begin * UNIT_COLUMNS;
    int64_t count = mk_min(hidden, range.end * UNIT_COLUMNS) - first;
    for (int64_t i = 0; i < waves->row_count; i++)
        mk_add_scaled(move->to + waves->rows[i].token * hidden + first,
                      move->weights ? move->weights[waves->rows[i].request] : 1,
                      move->from + i * hidden + first, count);
}

void mk_wave_combine(const struct mk_waves *waves, const float *weights, float *by_token) {
    mk_parallel(waves->threads, mk_ceil_div(waves->record->layer->info.hidden, UNIT_COLUMNS),
                combine_columns, &(struct move){waves, waves->out, weights, by_token});
}
