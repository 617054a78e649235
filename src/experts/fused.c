/* The fused pass, which is the CPU's fast path. It is two parallel loops.
 *
 * Gate and up: a unit of work is 32 rows of both matrices for one batch. That is one K-block of the
 * down projection's input, so the unit also activates and quantises its results while they are in
 * the CPU's cache. Some work needs a whole row: scales per super-block, and a column order. The
 * thread that finishes a batch's last unit does it, so it needs no loop of its own.
 *
 * Down and combine: a unit of work is 16 output columns for all tokens. It goes through the experts
 * in order and adds up in place, so no sum depends on the threads, and no expert's output is
 * stored unless a norm needs it. fused_down.c has this loop.
 *
 * Experts that are read from a disk arrive in waves, and both loops run once per wave. The first
 * loop takes every expert that has arrived. The second takes an expert only once all earlier ones
 * have arrived, which keeps the order of the sums. */
#include "experts/fused_scratch.h"
#include "experts/sums.h"
#include "threads/parallel.h"

enum { KBLOCK_PANELS = MK_KBLOCK / MK_PANEL };

/* Returns how many sums a branch keeps for this many of the pass's own tokens. */
static int64_t sum_count(const struct mk_pass *pass, int kind, int64_t tokens) {
    if (kind == MK_SHARED) return pass->layer->wrapped && pass->io.shared ? tokens : 0;
    if (pass->partial) return pass->partial->sum_count;
    return pass->io.y[MK_ROUTED] ? tokens : 0;
}

static struct mk_branch take_branch(const struct mk_pass *pass, int kind, struct mk_arena *arena) {
    const struct mk_expert_kind *experts = &pass->layer->kinds[kind];
    struct mk_branch branch = {.panels = mk_ceil_div(experts->width, MK_PANEL)};
    int64_t sums = sum_count(pass, kind, pass->capacity);
    if (!sums) return branch;
    branch.x = mk_activations_take(arena, pass->layer->input_needs, pass->capacity, experts->width);
    branch.starts = MK_TAKE(arena, float, sums);
    branch.totals = MK_TAKE(arena, mk_panel_sums, branch.panels * sums);
    if (!experts->output_norm) return branch;
    int64_t requests = pass->capacity * (kind == MK_ROUTED ? pass->io.top_k : 1);
    branch.outputs = MK_TAKE(arena, mk_panel_sums, branch.panels * requests);
    branch.output_rows = MK_TAKE(arena, float, pass->threads *branch.panels *MK_PANEL);
    return branch;
}

struct mk_fused_scratch *mk_fused_take_scratch(const struct mk_pass *pass, struct mk_arena *arena) {
    const moekit_layer *layer = pass->layer;
    struct mk_fused_scratch *placed = MK_TAKE(arena, struct mk_fused_scratch, 1);
    struct mk_fused_scratch s = {.input_bytes = mk_gather_bytes(layer->input_needs, 1)};
    for (int c = 0; c < MK_EXPERT_KINDS; c++) {
        const struct mk_expert_kind *kind = &layer->kinds[c];
        int64_t rows = pass->capacity * (c == MK_SHARED ? pass->io.shared : pass->io.top_k);
        s.branches[c] = take_branch(pass, c, arena);
        s.h[c] = mk_activations_take(arena, kind->needs, rows, kind->intermediate_size);
        s.h_bytes = mk_max(s.h_bytes, mk_reorder_bytes(kind->needs, 1));
    }
    s.lease = mk_layer_lease(layer, pass->threads);
    mk_lease_take(&s.lease, layer->info.experts, arena);
    s.first_batches = MK_TAKE(arena, int64_t, layer->info.experts + 2);
    s.arrived = MK_TAKE(arena, int64_t, mk_most_batches(pass));
    s.handovers = MK_TAKE(arena, struct mk_handover, mk_most_batches(pass));
    s.input_buffer = mk_arena_take(arena, s.input_bytes * MK_MAX_TOKENS * 2 * pass->threads);
    s.h_buffer = mk_arena_take(arena, s.h_bytes * pass->capacity * (pass->io.top_k + 1));
    if (placed) *placed = s;
    return placed;
}

static void list_demands(const struct mk_pass *pass) {
    struct mk_fused_scratch *s = pass->scratch;
    struct mk_lease *lease = &s->lease;
    lease->count = 0;
    for (int64_t i = 0; i < pass->batch_count; i++) {
        const struct mk_batch *batch = &pass->batches[i];
        if (i == 0 || batch->expert != batch[-1].expert) {
            s->first_batches[lease->count] = i;
            lease->demands[lease->count++] = (struct mk_demand){(int32_t)batch->expert, 0};
        }
        lease->demands[lease->count - 1].tokens += (int32_t)batch->count;
    }
    s->first_batches[lease->count] = pass->batch_count;
}

struct wave {
    const struct mk_pass *pass;
    int64_t arrived, routed_arrived; /* how many batches take the first loop */
};

static void prepare_tokens(const void *context, struct mk_range range) {
    const struct mk_pass *pass = context;
    const struct mk_partial *partial = pass->partial;
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        const struct mk_branch *branch = &pass->scratch->branches[kind];
        bool starts_at_zero = partial && kind == MK_ROUTED;
        int64_t width = branch->x.columns;
        for (int64_t t = range.begin; branch->sums && t < range.end; t++) {
            if (t < pass->io.tokens) {
                const float *x = pass->io.x[kind] + t * width;
                if (!starts_at_zero) branch->starts[t] = mk_initial_sum(x, width);
                mk_activations_set(&pass->layer->settings, &branch->x, t, x);
            } else if (starts_at_zero) {
                partial->unpack(pass->layer, partial->remote_tokens[t - pass->io.tokens],
                                &branch->x, t);
            }
        }
    }
}

static int64_t kblocks_of(const struct mk_pass *pass, int kind) {
    return mk_ceil_div(pass->layer->kinds[kind].intermediate_size, MK_KBLOCK);
}

/* Writes activated panels to h, the down projection's input. They are [panel][token], from
 * `first_kblock` on. */
static void write_h(const struct mk_pass *pass, const struct mk_batch *batch, int64_t first_kblock,
                    int64_t panels, mk_panel_sums *activated) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_activations *rows = &s->h[mk_batch_kind(pass, batch)];
    bool apply_weight = mk_weighing_of(pass, batch) == MK_WEIGH_H;
    for (int64_t panel = 0; panel < panels; panel += KBLOCK_PANELS) {
        int64_t column = first_kblock * MK_KBLOCK + panel * MK_PANEL;
        int64_t count = mk_min(MK_KBLOCK, rows->columns - column);
        for (int64_t t = 0; t < batch->count; t++) {
            float h[MK_KBLOCK];
            for (int64_t i = 0; i * MK_PANEL < count; i++)
                memcpy(h + i * MK_PANEL, activated[(panel + i) * batch->count + t],
                       sizeof *activated);
            for (int64_t i = 0; apply_weight && i < count; i++)
                h[i] *= pass->sorted_weights[batch->first + t];
            mk_activations_write(&pass->layer->settings, rows, mk_first_in_kind(pass, batch) + t,
                                 column, count, h);
        }
    }
}

/* Weighing a projection's output is the same as weighing its input, which many experts share. */
static void weigh_panels(const struct mk_pass *pass, const struct mk_batch *batch, int64_t panels,
                         mk_panel_sums *sums) {
    for (int64_t panel = 0; panel < panels; panel++, sums += batch->count)
        for (int64_t t = 0; t < batch->count; t++)
            for (int i = 0; i < MK_PANEL; i++) sums[t][i] *= pass->sorted_weights[batch->first + t];
}

static void gate_up_kblocks(const struct mk_pass *pass, const struct mk_batch *batch, int64_t begin,
                            int64_t end, int thread) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_settings *settings = &pass->layer->settings;
    const struct mk_expert_kind *kind = mk_kind_of_batch(pass, batch);
    const struct mk_branch *branch =
        &s->branches[pass->layer->wrapped ? mk_batch_kind(pass, batch) : MK_ROUTED];
    int first = mk_first_projection(pass->layer);
    struct mk_operand operands[2];
    for (int p = first; p <= MOEKIT_UP; p++) {
        const struct mk_packed *w = mk_batch_weights(pass, batch, p);
        if (p > first && mk_operand_share(&operands[p], settings, w, &operands[first])) continue;
        mk_operand_bind(&operands[p], settings, w, &branch->x, pass->sorted_tokens, batch->first,
                        batch->count,
                        s->input_buffer + (2 * thread + p) * s->input_bytes * MK_MAX_TOKENS);
    }

    /* With few tokens, many panels fit in `sums`. Staying with one matrix for that long keeps the
     * hardware prefetcher running. */
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[2][KBLOCK_PANELS * MK_MAX_TOKENS];
    int64_t run = MK_MAX_TOKENS / batch->count;
    for (int64_t kblock = begin; kblock < end; kblock += run) {
        int64_t panel = kblock * KBLOCK_PANELS;
        int64_t panels =
            mk_min(mk_min(kblock + run, end) * KBLOCK_PANELS, operands[first].w->panels) - panel;
        for (int p = first; p <= MOEKIT_UP; p++) {
            if (kblock == begin) mk_prefetch_panel(operands[p].w, panel);
            for (int64_t i = 0; i < panels; i++)
                mk_multiply_panel(&operands[p], panel + i, sums[p] + i * batch->count);
            if (kind->weight_on_input) weigh_panels(pass, batch, panels, sums[p]);
        }
        settings->kernels.activate(&kind->gating, (float *)sums[first], (float *)sums[MOEKIT_UP],
                                   panels * batch->count * MK_PANEL, (float *)sums[MOEKIT_UP]);
        write_h(pass, batch, kblock, panels, sums[MOEKIT_UP]);
    }
}

static void bind_down(const struct mk_pass *pass, const struct mk_batch *batch,
                      struct mk_operand *down) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_settings *settings = &pass->layer->settings;
    const struct mk_activations *h = &s->h[mk_batch_kind(pass, batch)];
    int64_t first = mk_first_in_kind(pass, batch);
    for (int64_t t = 0; t < batch->count; t++) mk_activations_finish(settings, h, first + t);
    mk_operand_bind(down, settings, mk_batch_weights(pass, batch, MOEKIT_DOWN), h, NULL, first,
                    batch->count, s->h_buffer + batch->first * s->h_bytes);
}

static int64_t gate_up_unit_count(const struct wave *wave) {
    return wave->routed_arrived * kblocks_of(wave->pass, MK_ROUTED) +
           (wave->arrived - wave->routed_arrived) * kblocks_of(wave->pass, MK_SHARED);
}

static void gate_up_units(const void *context, struct mk_range range) {
    const struct wave *wave = context;
    const struct mk_pass *pass = wave->pass;
    const struct mk_fused_scratch *s = pass->scratch;
    int64_t routed_units = wave->routed_arrived * kblocks_of(pass, MK_ROUTED);
    for (int64_t unit = range.begin; unit < range.end;) {
        bool shared = unit >= routed_units;
        int64_t kblocks = kblocks_of(pass, shared ? MK_SHARED : MK_ROUTED);
        int64_t index = shared ? unit - routed_units : unit;
        int64_t begin = index % kblocks;
        int64_t end = mk_min(kblocks, begin + range.end - unit);
        int64_t batch = s->arrived[(shared ? wave->routed_arrived : 0) + index / kblocks];
        gate_up_kblocks(pass, &pass->batches[batch], begin, end, range.thread);
        struct mk_handover *handover = &s->handovers[batch];
        if (atomic_fetch_sub(&handover->kblocks_left, end - begin) == end - begin)
            bind_down(pass, &pass->batches[batch], &handover->down);
        unit += end - begin;
    }
}

static moekit_status run_wave(const struct mk_lease *lease, const void *context,
                              moekit_error *error) {
    (void)error;
    /* While experts are still on their way, a few tokens leave half of the cores to the readers.
     * Workers that lost theirs to a reader would keep the others waiting at each loop's end. */
    struct mk_pass now = *(const struct mk_pass *)context;
    if (lease->ready < lease->count && mk_pass_tokens(&now) <= MK_SMALL_BATCH)
        now.threads = (now.threads + 1) / 2;
    const struct mk_pass *pass = &now;
    const struct mk_fused_scratch *s = pass->scratch;
    struct wave wave = {.pass = pass};
    for (int64_t i = 0; i < lease->arrival_count; i++) {
        const int64_t *first = &s->first_batches[lease->arrivals[i]];
        for (int64_t batch = first[0]; batch < first[1]; batch++) {
            s->arrived[wave.arrived++] = batch;
            wave.routed_arrived += batch < pass->routed_batches;
            atomic_init(&s->handovers[batch].kblocks_left,
                        kblocks_of(pass, mk_batch_kind(pass, &pass->batches[batch])));
        }
    }
    mk_parallel(pass->threads, gate_up_unit_count(&wave), gate_up_units, &wave);
    int64_t begin = s->first_batches[lease->released];
    int64_t end = s->first_batches[lease->ready];
    if (begin < end || pass->batch_count == 0) mk_fused_down(pass, begin, end);
    return MOEKIT_OK;
}

moekit_status mk_fused_run(const struct mk_pass *pass, moekit_error *error) {
    struct mk_fused_scratch *s = pass->scratch;
    list_demands(pass);
    struct mk_branch *routed = &s->branches[MK_ROUTED];
    struct mk_branch *shared = &s->branches[MK_SHARED];
    routed->sums = sum_count(pass, MK_ROUTED, pass->io.tokens);
    shared->sums = sum_count(pass, MK_SHARED, pass->io.tokens);
    routed->end_batch = shared->first_batch =
        pass->layer->wrapped ? pass->routed_batches : pass->batch_count;
    shared->end_batch = pass->batch_count;
    if (pass->partial && routed->sums) memset(routed->starts, 0, routed->sums * sizeof(float));
    int64_t tokens = mk_pass_tokens(pass);
    mk_parallel(mk_threads_for_tokens(pass->threads, tokens), tokens, prepare_tokens, pass);
    return mk_lease_run(&s->lease, tokens, run_wave, pass, error);
}
