/* The experts' forward pass as separate matmuls. It does what the fused pass cannot: it keeps the
 * gate and up projections' outputs, and reads weights in place. On packed weights it gives the same
 * bits as the fused pass. */
#include "experts/sums.h"
#include "threads/parallel.h"
#include "train/segment.h"

struct forward {
    const struct mk_saved_pass *saved;
    moekit_workspace *workspace;
    float *y;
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
    for (int64_t at = range.begin * kind->intermediate_size;
         at < range.end * kind->intermediate_size; at += kind->intermediate_size)
        layer->settings.kernels.activate(&kind->gating, f->gate_up[mk_first_projection(layer)] + at,
                                         f->gate_up[MOEKIT_UP] + at, kind->intermediate_size,
                                         f->segment.h + at);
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
    mk_segment_combine(segment, f->saved->weights[segment->kind], f->y);
    return MOEKIT_OK;
}

static void start_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    int64_t hidden = f->saved->layer->info.hidden;
    for (int64_t t = range.begin; t < range.end; t++) {
        float start = mk_initial_sum(f->saved->x + t * hidden, hidden);
        for (int64_t i = 0; i < hidden; i++) f->y[t * hidden + i] = start;
    }
}

static void finish_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    int64_t hidden = f->saved->layer->info.hidden;
    mk_finish_sums(f->saved->layer, f->y + range.begin * hidden,
                   (range.end - range.begin) * hidden);
}

moekit_status mk_forward_in_segments(const struct mk_saved_pass *saved, moekit_workspace *workspace,
                                     float *y, moekit_error *error) {
    struct forward f = {saved, workspace, .y = y};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &f, error));
    mk_parallel(f.segment.threads, saved->tokens, start_sums, &f);
    MK_TRY(mk_segment_run(&f.segment, (bool[]){true, true}, saved->tokens, run_segment, &f, error));
    mk_parallel(f.segment.threads, saved->tokens, finish_sums, &f);
    return MOEKIT_OK;
}
