#include "train/segment.h"

#include "base/vectors.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

enum { SEGMENT_ROWS = 512, SEGMENT_FLOATS = 32 << 20, UNIT_COLUMNS = 64 };

/* Returns the most rows in a segment. An expert with more requests is cut into several batches,
 * whose weight gradients are added. The limit decides the order of those sums, so it depends only
 * on the layer's shape. */
static int64_t most_rows(const moekit_layer *layer) {
    int64_t row_floats = 3 * mk_widest_sum(layer) + 4 * mk_widest_expert(layer);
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
    segment->x = MK_TAKE(arena, float, rows *mk_widest_sum(layer));
    segment->out = MK_TAKE(arena, float, rows *mk_widest_sum(layer));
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

/* Lists the batches and rows of experts `first` to `last` that lie between two positions. */
static void fill(struct mk_segment *segment, int64_t first, int64_t last, int64_t begin,
                 int64_t end) {
    const struct mk_saved_pass *saved = segment->saved;
    bool shared = first == saved->layer->info.experts;
    segment->kind = shared ? MK_SHARED : MK_ROUTED;
    segment->first = shared ? begin - saved->offsets[first] : begin;
    segment->row_count = end - begin;
    segment->batch_count = 0;
    for (int64_t expert = first; expert <= last; expert++) {
        struct mk_batch batch = mk_batch_within(saved->offsets, expert, begin, end);
        if (!batch.count) continue;
        batch.first -= begin;
        for (int64_t row = batch.first; row < batch.first + batch.count; row++) {
            int64_t request = shared ? segment->first + row : saved->requests[begin + row];
            segment->rows[row] = (struct mk_segment_row){shared ? request : request / saved->top_k,
                                                         request, segment->batch_count};
        }
        segment->batches[segment->batch_count++] = batch;
    }
}

/* Runs the segments of experts `first` to `last`, which are all routed or are the shared one. */
static moekit_status run_experts(const struct run *run, int64_t first, int64_t last,
                                 moekit_error *error) {
    struct mk_segment *segment = run->segment;
    const int64_t *offsets = segment->saved->offsets;
    for (int64_t begin = offsets[first]; begin < offsets[last + 1]; begin += segment->row_count) {
        MK_TRY(mk_check_interrupt(error));
        fill(segment, first, last, begin,
             mk_segment_end(offsets, last + 1, begin, segment->capacity));
        MK_TRY(run->callback(run->context, error));
    }
    return MOEKIT_OK;
}

static moekit_status run_ready(const struct mk_lease *lease, const void *context,
                               moekit_error *error) {
    const struct run *run = context;
    if (lease->released == lease->ready) return MOEKIT_OK;
    int64_t shared = run->segment->saved->layer->info.experts;
    int64_t first = lease->demands[lease->released].expert;
    int64_t last = lease->demands[lease->ready - 1].expert;
    if (first < shared) MK_TRY(run_experts(run, first, mk_min(last, shared - 1), error));
    return last == shared ? run_experts(run, shared, shared, error) : MOEKIT_OK;
}

static moekit_status run_all(void *context, moekit_error *error) {
    const struct run *run = context;
    struct mk_lease *lease = &run->segment->lease;
    if (run->segment->saved->layer->settings.precision != MOEKIT_PRECISION_REFERENCE)
        return mk_lease_run(lease, run->tokens, run_ready, run, error);
    lease->ready = lease->count; /* reference precision loads nothing */
    return run_ready(lease, run, error);
}

moekit_status mk_segment_run(struct mk_segment *segment, const bool wanted[MK_EXPERT_KINDS],
                             int64_t tokens, mk_segment_callback *callback, void *context,
                             moekit_error *error) {
    const struct mk_saved_pass *r = segment->saved;
    struct mk_lease *lease = &segment->lease;
    int64_t experts = r->layer->info.experts;
    if (wanted[MK_ROUTED]) mk_demand_sorted(lease, r->offsets, 0, experts);
    if (wanted[MK_SHARED]) mk_demand_sorted(lease, r->offsets, experts, experts + 1);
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
    int64_t width = mk_segment_kind(move->segment)->width;
    for (int64_t i = range.begin; i < range.end; i++)
        memcpy(move->to + i * width, move->from + move->segment->rows[i].token * width,
               width * sizeof(float));
}

void mk_segment_gather(const struct mk_segment *segment, const float *by_token, float *rows) {
    mk_parallel(segment->threads, segment->row_count, gather_rows,
                &(struct move){segment, by_token, NULL, rows});
}

/* Applies projections `first` to `last` of each row's expert. `outputs` starts with the first's. */
static moekit_status project(const struct mk_segment *segment, int first, int last,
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

moekit_status mk_segment_gate_up(const struct mk_segment *segment, float *const gate_up[2],
                                 moekit_error *error) {
    int first = mk_first_projection(segment->saved->layer);
    mk_segment_gather(segment, segment->saved->x[segment->kind], segment->x);
    return project(segment, first, MOEKIT_UP, segment->x, gate_up + first, error);
}

moekit_status mk_segment_down(const struct mk_segment *segment, moekit_error *error) {
    return project(segment, MOEKIT_DOWN, MOEKIT_DOWN, segment->h, &segment->out, error);
}

static void combine_columns(const void *context, struct mk_range range) {
    const struct move *move = context;
    const struct mk_segment *segment = move->segment;
    int64_t width = mk_segment_kind(segment)->width;
    int64_t first = range.begin * UNIT_COLUMNS;
    int64_t count = mk_min(width, range.end * UNIT_COLUMNS) - first;
    for (int64_t i = 0; i < segment->row_count; i++)
        mk_add_scaled(move->to + segment->rows[i].token * width + first,
                      move->weights ? move->weights[segment->rows[i].request] : 1,
                      move->from + i * width + first, count);
}

void mk_segment_combine(const struct mk_segment *segment, const float *weights, float *by_token) {
    mk_parallel(segment->threads, mk_ceil_div(mk_segment_kind(segment)->width, UNIT_COLUMNS),
                combine_columns, &(struct move){segment, segment->out, weights, by_token});
}
