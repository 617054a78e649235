/* The experts' forward pass as separate matmuls. It does what the fused pass cannot: it keeps the
 * gate and up projections' outputs, and reads weights in place. On packed weights it gives the same
 * bits as the fused pass. */
#include "experts/sums.h"
#include "threads/parallel.h"
#include "train/segment.h"

struct forward {
    const struct mk_saved_pass *saved;
    moekit_workspace *workspace;
    float *const *y; /* by kind */
    struct mk_segment segment;
    float *gate_up[2];
};

static void carve(void *object, struct mk_arena *arena) {
    struct forward *f = object;
    mk_segment_take(&f->segment, f->saved, f->workspace, arena);
}

static void activate_rows(const void *context, struct mk_range range) {
    const struct forward *f = context;
    const moekit_layer *layer = f->saved->layer;
    const struct mk_expert_kind *kind = mk_segment_kind(&f->segment);
    int first = mk_first_projection(layer);
    int64_t size = kind->intermediate_size;
    for (int64_t row = range.begin; row < range.end; row++) {
        int64_t at = row * size;
        float weight = f->saved->weights[f->segment.kind][f->segment.rows[row].request];
        for (int p = first; kind->weight_on_input && p <= MOEKIT_UP; p++)
            for (int64_t i = at; i < at + size; i++) f->gate_up[p][i] *= weight;
        layer->settings.kernels.activate(&kind->gating, f->gate_up[first] + at,
                                         f->gate_up[MOEKIT_UP] + at, size, f->segment.h + at);
    }
}

static void norm_outputs(const void *context, struct mk_range range) {
    const struct mk_segment *segment = context;
    const struct mk_expert_kind *kind = mk_segment_kind(segment);
    for (int64_t row = range.begin; row < range.end; row++) {
        float *out = segment->out + row * kind->width;
        mk_norm_apply(kind->output_norm, segment->batches[segment->rows[row].batch].expert, out,
                      out);
    }
}

static moekit_status run_segment(void *context, moekit_error *error) {
    struct forward *f = context;
    const struct mk_segment *segment = &f->segment;
    int first = mk_first_projection(f->saved->layer);
    for (int p = first; p <= MOEKIT_UP; p++)
        f->gate_up[p] = f->saved->keeps ? mk_segment_kept(segment, p) : segment->gate_up[p];
    MK_TRY(mk_segment_gate_up(segment, f->gate_up, error));
    mk_parallel(segment->threads, segment->row_count, activate_rows, f);
    MK_TRY(mk_segment_down(segment, error));
    const struct mk_expert_kind *kind = mk_segment_kind(segment);
    if (kind->output_norm) mk_parallel(segment->threads, segment->row_count, norm_outputs, segment);
    mk_segment_combine(segment, kind->weight_on_input ? NULL : f->saved->weights[segment->kind],
                       f->y[segment->kind]);
    return MOEKIT_OK;
}

static void start_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    for (int c = 0; c < mk_sums_per_token(f->saved->layer); c++) {
        int64_t width = f->saved->layer->kinds[c].width;
        for (int64_t t = range.begin; f->y[c] && t < range.end; t++) {
            float start = mk_initial_sum(f->saved->x[c] + t * width, width);
            for (int64_t i = 0; i < width; i++) f->y[c][t * width + i] = start;
        }
    }
}

static void finish_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    const moekit_layer *layer = f->saved->layer;
    for (int c = 0; c < mk_sums_per_token(layer); c++) {
        int64_t width = layer->kinds[c].width;
        if (f->y[c])
            mk_finish_sums(layer, f->y[c] + range.begin * width, (range.end - range.begin) * width);
    }
}

moekit_status mk_forward_in_segments(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                     float *const y[MK_EXPERT_KINDS], moekit_error *error) {
    struct forward f = {saved, workspace, .y = y};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &f, error));
    mk_parallel(f.segment.threads, saved->tokens, start_sums, &f);
    MK_TRY(mk_segment_run(&f.segment, (bool[]){true, true}, saved->tokens, run_segment, &f, error));
    mk_parallel(f.segment.threads, saved->tokens, finish_sums, &f);
    return MOEKIT_OK;
}
