/* The fused pass's second loop: the down projection and the weighted sum. See fused.c. */
#include "experts/fused_scratch.h"
#include "experts/sums.h"
#include "threads/parallel.h"

/* The totals that a thread works on at once should stay in its L2 cache. */
enum { TOTALS_BYTES = 192 << 10, FEWEST_PANELS = 4 };

/* One branch's share of a wave. */
struct job {
    const struct mk_pass *pass;
    int kind;
    const struct mk_branch *branch;
    const struct mk_batch *begin, *end;
    bool opens, closes; /* it has the first, or the last, terms of the sums */
    int64_t requests;   /* of the branch's kind */
};

static const struct mk_operand *operand_of(const struct job *job, const struct mk_batch *batch) {
    return &job->pass->scratch->handovers[batch - job->pass->batches].down;
}

static mk_panel_sums *stored_outputs(const struct job *job, const struct mk_batch *batch,
                                     int64_t panel) {
    return job->branch->outputs + panel * job->requests + mk_first_in_kind(job->pass, batch);
}

static void store_outputs(const void *context, struct mk_range panels) {
    const struct job *job = context;
    for (const struct mk_batch *batch = job->begin; batch < job->end; batch++)
        for (int64_t panel = panels.begin; panel < panels.end; panel++)
            mk_multiply_panel(operand_of(job, batch), panel, stored_outputs(job, batch, panel));
}

/* A unit of work is one batch. */
static void norm_outputs(const void *context, struct mk_range range) {
    const struct job *job = context;
    const struct mk_branch *branch = job->branch;
    float *row = branch->output_rows + range.thread * branch->panels * MK_PANEL;
    for (const struct mk_batch *batch = job->begin + range.begin; batch < job->begin + range.end;
         batch++)
        for (int64_t t = 0; t < batch->count; t++) {
            for (int64_t panel = 0; panel < branch->panels; panel++)
                memcpy(row + panel * MK_PANEL, stored_outputs(job, batch, panel)[t],
                       sizeof(mk_panel_sums));
            mk_norm_apply(job->pass->layer->kinds[job->kind].output_norm, batch->expert, row, row);
            for (int64_t panel = 0; panel < branch->panels; panel++)
                memcpy(stored_outputs(job, batch, panel)[t], row + panel * MK_PANEL,
                       sizeof(mk_panel_sums));
        }
}

static void add_batch(const struct job *job, const struct mk_batch *batch, struct mk_range panels) {
    const struct mk_pass *pass = job->pass;
    const struct mk_branch *branch = job->branch;
    const int32_t *rows = pass->sorted_sums + batch->first;
    const float *weights =
        mk_weighing_of(pass, batch) == MK_WEIGH_OUTPUT ? pass->sorted_weights + batch->first : NULL;
    _Alignas(MK_CACHE_LINE) mk_panel_sums computed[MK_MAX_TOKENS];
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        mk_panel_sums *totals = branch->totals + panel * branch->sums;
        mk_panel_sums *outputs = branch->outputs ? stored_outputs(job, batch, panel) : computed;
        for (int64_t t = 0; t < batch->count; t++) __builtin_prefetch(totals[rows[t]]);
        if (!branch->outputs) {
            if (panel + 1 == panels.end && batch + 1 < job->end)
                mk_prefetch_panel(mk_batch_weights(pass, batch + 1, MOEKIT_DOWN), panels.begin);
            mk_multiply_panel(operand_of(job, batch), panel, computed);
        }
        pass->layer->settings.kernels.accumulate(outputs, weights, rows, batch->count, totals);
    }
}

static void write_output(const struct job *job, struct mk_range panels) {
    const struct mk_branch *branch = job->branch;
    int64_t width = branch->x.columns;
    int64_t first = panels.begin * MK_PANEL;
    int64_t end = mk_min(width, panels.end * MK_PANEL);
    for (int64_t t = 0; t < branch->sums; t++) {
        float *y = job->pass->io.y[job->kind] + t * width;
        for (int64_t panel = panels.begin; panel < panels.end; panel++)
            memcpy(y + panel * MK_PANEL, branch->totals[panel * branch->sums + t],
                   mk_min(MK_PANEL, end - panel * MK_PANEL) * sizeof(float));
        mk_finish_sums(job->pass->layer, y + first, end - first);
    }
}

static void write_partial_sums(const struct job *job, struct mk_range panels) {
    const struct mk_branch *branch = job->branch;
    const struct mk_sum *sums = job->pass->partial->sums;
    for (int64_t row = 0; row < branch->sums; row++)
        for (int64_t panel = panels.begin; panel < panels.end; panel++) {
            const float *totals = branch->totals[panel * branch->sums + row];
            int64_t first = panel * MK_PANEL;
            int64_t count = mk_min(MK_PANEL, branch->x.columns - first);
            if (!sums[row].narrow) {
                memcpy(sums[row].values + first * sizeof *totals, totals, count * sizeof *totals);
                continue;
            }
            uint16_t halves[MK_PANEL];
            for (int i = 0; i < MK_PANEL; i++) halves[i] = mk_to_bf16(totals[i]);
            memcpy(sums[row].values + first * sizeof *halves, halves, count * sizeof *halves);
        }
}

static void add_up(const void *context, struct mk_range range) {
    const struct job *job = context;
    const struct mk_branch *branch = job->branch;
    int64_t rows = branch->sums;
    int64_t most = mk_max(FEWEST_PANELS, TOTALS_BYTES / (rows * sizeof(mk_panel_sums)));
    bool partial = job->pass->partial && job->kind == MK_ROUTED;
    for (int64_t begin = range.begin; begin < range.end; begin += most) {
        struct mk_range panels = {begin, mk_min(begin + most, range.end), range.thread};
        for (int64_t panel = begin; job->opens && panel < panels.end; panel++)
            for (int64_t row = 0; row < rows; row++)
                for (int i = 0; i < MK_PANEL; i++)
                    branch->totals[panel * rows + row][i] = branch->starts[row];
        for (const struct mk_batch *batch = job->begin; batch < job->end; batch++)
            add_batch(job, batch, panels);
        if (job->closes) (partial ? write_partial_sums : write_output)(job, panels);
    }
}

void mk_fused_down(const struct mk_pass *pass, int64_t begin, int64_t end) {
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        const struct mk_branch *branch = &pass->scratch->branches[kind];
        int64_t first = mk_max(begin, branch->first_batch);
        int64_t last = mk_min(end, branch->end_batch);
        /* A branch without batches still has to write its sums, once. */
        bool empty = branch->first_batch == branch->end_batch;
        if (!branch->sums || (empty ? end < pass->batch_count : first >= last)) continue;
        if (empty) first = last = branch->first_batch;
        struct job job = {pass,
                          kind,
                          branch,
                          pass->batches + first,
                          pass->batches + last,
                          .opens = first == branch->first_batch,
                          .closes = last == branch->end_batch,
                          .requests = kind == MK_ROUTED ? pass->routed_requests : branch->sums};
        if (branch->outputs) {
            mk_parallel(pass->threads, branch->panels, store_outputs, &job);
            mk_parallel(pass->threads, last - first, norm_outputs, &job);
        }
        mk_parallel(pass->threads, branch->panels, add_up, &job);
    }
}
