#include "train/segment.h"

#include "base/vectors.h"
#include "threads/parallel.h"

enum { SEGMENT_ROWS = 512, SEGMENT_FLOATS = 32 << 20, UNIT_COLUMNS = 64 };

/* An expert with more requests is cut into batches of this many, whose weight gradients add up. So
 * it may depend on nothing but the layer's shape. */
static int64_t most_rows(const moekit_layer *layer) {
    int64_t row_floats = 3 * layer->info.hidden + 4 * mk_widest_expert(layer);
    return mk_min(SEGMENT_ROWS, SEGMENT_FLOATS / row_floats);
}

void mk_segment_take(struct mk_segment *segment, const struct mk_saved_pass *saved,
                     moekit_workspace *workspace, struct mk_arena *arena) {
    const moekit_layer *layer = saved->layer;
    int64_t rows = mk_min(most_rows(layer), saved->tokens * mk_max(saved->top_k, 1));
    *segment = (struct mk_segment){saved, mk_workspace_threads(workspace, layer->settings.threads),
                                   .capacity = rows};
    segment->matmuls = mk_matmul_queue_take(&layer->settings, workspace, arena);
    segment->lease = mk_layer_lease(layer, segment->threads);
    mk_lease_take(&segment->lease, layer->info.experts, arena);
    segment->rows = MK_TAKE(arena, struct mk_segment_row, rows);
    segment->batches = MK_TAKE(arena, struct mk_batch, rows);
    segment->x = MK_TAKE(arena, float, rows * layer->info.hidden);
    segment->out = MK_TAKE(arena, float, rows * layer->info.hidden);
    segment->h = MK_TAKE(arena, float, rows *mk_widest_expert(layer));
    for (int p = mk_first_projection(layer); p <= MOEKIT_UP; p++)
        segment->gate_up[p] = MK_TAKE(arena, float, rows *mk_widest_expert(layer));
}

struct run {
    struct mk_segment *segment;
    mk_segment_callback *callback;
    void *context;
    int64_t tokens;
};

static moekit_status end_segment(const struct run *run, moekit_error *error) {
    if (run->segment->row_count) MK_TRY(run->callback(run->context, error));
    run->segment->row_count = run->segment->batch_count = 0;
    return MOEKIT_OK;
}

static moekit_status add_expert(const struct run *run, int64_t expert, moekit_error *error) {
    struct mk_segment *segment = run->segment;
    const struct mk_saved_pass *r = segment->saved;
    int kind = expert == r->layer->info.experts ? MK_SHARED : MK_ROUTED;
    int64_t base = kind == MK_SHARED ? r->offsets[expert] : 0;
    int64_t end = r->offsets[expert + 1] - base;
    for (int64_t at = r->offsets[expert] - base; at < end;) {
        int64_t count = mk_min(segment->capacity, end - at);
        if (kind != segment->kind || segment->row_count + count > segment->capacity)
            MK_TRY(end_segment(run, error));
        if (!segment->row_count) segment->first = at;
        segment->kind = kind;
        segment->batches[segment->batch_count] =
            (struct mk_batch){expert, segment->row_count, count};
        for (; count > 0; count--, at++) {
            int64_t request = kind == MK_SHARED ? at : r->requests[at];
            segment->rows[segment->row_count++] = (struct mk_segment_row){
                kind == MK_SHARED ? at : request / r->top_k, request, segment->batch_count};
        }
        segment->batch_count++;
    }
    return MOEKIT_OK;
}

static moekit_status run_ready(const struct mk_lease *lease, const void *context,
                               moekit_error *error) {
    for (int64_t i = lease->released; i < lease->ready; i++)
        MK_TRY(add_expert(context, lease->demands[i].expert, error));
    return end_segment(context, error);
}

static moekit_status run_all(void *context, moekit_error *error) {
    const struct run *run = context;
    struct mk_lease *lease = &run->segment->lease;
    if (run->segment->saved->layer->settings.precision != MOEKIT_PRECISION_REFERENCE)
        return mk_lease_run(lease, run->tokens, run_ready, run, error);
    lease->ready = lease->count; /* nothing is packed */
    return run_ready(lease, run, error);
}

moekit_status mk_segment_run(struct mk_segment *segment, const bool wanted[MK_EXPERT_KINDS],
                             int64_t tokens, mk_segment_callback *callback, void *context,
                             moekit_error *error) {
    const struct mk_saved_pass *r = segment->saved;
    struct mk_lease *lease = &segment->lease;
    int64_t experts = r->layer->info.experts;
    for (int32_t e = 0; e <= experts; e++) {
        int64_t count = mk_min(r->offsets[e + 1] - r->offsets[e], INT32_MAX);
        if (count && wanted[e == experts])
            lease->demands[lease->count++] = (struct mk_demand){e, (int32_t)count};
    }
    return mk_parallel_region(segment->threads, run_all,
                              &(struct run){segment, callback, context, tokens}, error);
}

struct move {
    const struct mk_segment *segment;
    const float *from, *weights;
    float *to;
};

static void gather_rows(const void *context, struct mk_range range) {
    const struct move *move = context;
    int64_t hidden = move->segment->saved->layer->info.hidden;
    for (int64_t i = range.begin; i < range.end; i++)
        memcpy(move->to + i * hidden, move->from + move->segment->rows[i].token * hidden,
               hidden * sizeof(float));
}

void mk_segment_gather(const struct mk_segment *segment, const float *by_token, float *rows) {
    mk_parallel(segment->threads, segment->row_count, gather_rows,
                &(struct move){segment, by_token, NULL, rows});
}

moekit_status mk_segment_project(const struct mk_segment *segment, int first, int last,
                                 const float *inputs, float *const *outputs, moekit_error *error) {
    for (int64_t i = 0; i < segment->batch_count; i++)
        for (int p = first; p <= last; p++) {
            struct mk_batch batch = segment->batches[i];
            struct mk_weights *weights = mk_expert_weights(segment->saved->layer, batch.expert, p);
            const moekit_matrix *matrix = &weights->source.matrix;
            MK_TRY(mk_queue_output(segment->matmuls, weights,
                                   inputs + batch.first * matrix->columns, batch.count,
                                   outputs[p - first] + batch.first * matrix->rows, error));
        }
    return mk_matmul_queue_flush(segment->matmuls, error);
}

static void combine_columns(const void *context, struct mk_range range) {
    const struct move *move = context;
    const struct mk_segment *segment = move->segment;
    int64_t hidden = segment->saved->layer->info.hidden;
    int64_t first = range.begin * UNIT_COLUMNS;
    int64_t count = mk_min(hidden, range.end * UNIT_COLUMNS) - first;
    for (int64_t i = 0; i < segment->row_count; i++)
        mk_add_scaled(move->to + segment->rows[i].token * hidden + first,
                      move->weights ? move->weights[segment->rows[i].request] : 1,
                      move->from + i * hidden + first, count);
}

void mk_segment_combine(const struct mk_segment *segment, const float *weights, float *by_token) {
    mk_parallel(segment->threads, mk_ceil_div(segment->saved->layer->info.hidden, UNIT_COLUMNS),
                combine_columns, &(struct move){segment, segment->out, weights, by_token});
}
