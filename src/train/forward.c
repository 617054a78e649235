/* The experts' forward pass in separate products, for what the fused one cannot do: keep the gate
 * and up projections' outputs, and read weights in place. On packed weights it gives the same bits.
 */
#include "base/threads.h"
#include "train/waves.h"

struct forward {
    const struct mk_record *record;
    moekit_workspace *workspace;
    float *y;
    struct mk_waves waves;
    float *gate_up[2];
};

static void carve(void *object, struct mk_arena *arena) {
    struct forward *f = object;
    mk_waves_take(&f->waves, f->record, f->workspace, arena);
}

static void activate_rows(const void *context, struct mk_range range) {
    const struct forward *f = context;
    const moekit_layer *layer = f->record->layer;
    const struct mk_expert_class *class = mk_wave_class(&f->waves);
    for (int64_t at = range.begin * class->width; at < range.end * class->width; at += class->width)
        layer->engine.kernels.activate(&class->gating, f->gate_up[mk_first_projection(layer)] + at,
                                       f->gate_up[MOEKIT_UP] + at, class->width, f->waves.h + at);
}

static moekit_status run_wave(void *context, moekit_error *error) {
    struct forward *f = context;
    const struct mk_waves *waves = &f->waves;
    int first = mk_first_projection(f->record->layer);
    for (int p = first; p <= MOEKIT_UP; p++)
        f->gate_up[p] = f->record->keeps ? mk_wave_kept(waves, p) : waves->gate_up[p];
    mk_wave_gather(waves, f->record->x, waves->x);
    MK_TRY(mk_wave_project(waves, first, MOEKIT_UP, waves->x, f->gate_up + first, error));
    mk_parallel(waves->threads, waves->row_count, activate_rows, f);
    MK_TRY(mk_wave_project(waves, MOEKIT_DOWN, MOEKIT_DOWN, waves->h, &waves->out, error));
    mk_wave_combine(waves, f->record->weights[waves->class], f->y);
    return MOEKIT_OK;
}

static void start_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    int64_t hidden = f->record->layer->info.hidden;
    for (int64_t t = range.begin; t < range.end; t++) {
        float start = mk_starting_sum(f->record->x + t * hidden, hidden);
        for (int64_t i = 0; i < hidden; i++) f->y[t * hidden + i] = start;
    }
}

static void finish_sums(const void *context, struct mk_range range) {
    const struct forward *f = context;
    int64_t hidden = f->record->layer->info.hidden;
    mk_finish_sums(f->record->layer, f->y + range.begin * hidden,
                   (range.end - range.begin) * hidden);
}

moekit_status mk_forward_in_waves(const struct mk_record *record, moekit_workspace *workspace,
                                  float *y, moekit_error *error) {
    struct forward f = {record, workspace, .y = y};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &f, error));
    mk_parallel(f.waves.threads, record->tokens, start_sums, &f);
    MK_TRY(mk_waves_run(&f.waves, (bool[]){true, true}, record->tokens, run_wave, &f, error));
    mk_parallel(f.waves.threads, record->tokens, finish_sums, &f);
    return MOEKIT_OK;
}
