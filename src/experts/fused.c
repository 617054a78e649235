/* The fused pass, which is the CPU's fast path. It is two parallel loops.
 *
 * Gate and up: a unit of work is 32 rows of both matrices for one batch. That is one K-block of the
 * down projection's input, so the unit also activates and quantises its results while they are in
 * the CPU's cache. Some work needs a whole row: scales per super-block, and a column order. The
 * thread that finishes a batch's last unit does it, so it needs no loop of its own.
 *
 * Down and combine: a unit of work is 16 output columns for all tokens. It goes through the experts
 * in order and adds up in place, so no expert's output is stored and no sum depends on the threads.
 *
 * Experts that are read from a disk arrive in waves, and both loops run once per wave. The first
 * loop takes every expert that has arrived. The second takes an expert only once all earlier ones
 * have arrived, which keeps the order of the sums. */
#include "experts/fused.h"
#include "experts/sums.h"
#include "threads/parallel.h"

/* The totals that a thread works on at once should stay in its L2 cache. */
enum { TOTALS_BYTES = 192 << 10, FEWEST_PANELS = 4 };

enum { KBLOCK_PANELS = MK_KBLOCK / MK_PANEL };

/* What a batch passes from the first loop to the second. */
struct handover {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t kblocks_left;
    struct mk_operand down;
};

struct mk_fused_scratch {
    struct mk_activations x, h[MK_EXPERT_KINDS];
    float *starts;         /* [sums]: the value that each sum starts from */
    mk_panel_sums *totals; /* [panels, sums] */
    struct mk_lease lease;
    int64_t *first_batches;       /* the first batch of each demand, and the end of the last */
    int64_t *arrived;             /* the batches whose experts came in this wave */
    struct handover *handovers;   /* one for each batch */
    uint8_t *input_buffer;        /* for reordered columns of x: two batches per thread */
    uint8_t *h_buffer;            /* for reordered columns of h: one row per request */
    int64_t input_bytes, h_bytes; /* of one row in those two buffers */
};

static int64_t down_unit_count(const struct mk_pass *pass) {
    return mk_ceil_div(pass->layer->info.hidden, MK_PANEL);
}

struct mk_fused_scratch *mk_fused_take_scratch(const struct mk_pass *pass, struct mk_arena *arena) {
    const moekit_layer *layer = pass->layer;
    struct mk_fused_scratch *placed = MK_TAKE(arena, struct mk_fused_scratch, 1);
    struct mk_fused_scratch s = {.input_bytes = mk_reorder_bytes(layer->input_needs, 1)};
    s.x = mk_activations_take(arena, layer->input_needs, pass->capacity, layer->info.hidden);
    for (int c = 0; c < MK_EXPERT_KINDS; c++) {
        const struct mk_expert_kind *kind = &layer->kinds[c];
        int64_t rows = pass->capacity * (c == MK_SHARED ? pass->shared : pass->top_k);
        s.h[c] = mk_activations_take(arena, kind->needs, rows, kind->intermediate_size);
        s.h_bytes = mk_max(s.h_bytes, mk_reorder_bytes(kind->needs, 1));
    }
    int64_t sums = mk_sum_count(pass, pass->capacity);
    s.starts = MK_TAKE(arena, float, sums);
    s.totals = MK_TAKE(arena, mk_panel_sums, down_unit_count(pass) * sums);
    s.lease = mk_layer_lease(layer, pass->threads);
    mk_lease_take(&s.lease, layer->info.experts, arena);
    s.first_batches = MK_TAKE(arena, int64_t, layer->info.experts + 2);
    s.arrived = MK_TAKE(arena, int64_t, mk_most_batches(pass));
    s.handovers = MK_TAKE(arena, struct handover, mk_most_batches(pass));
    s.input_buffer = mk_arena_take(arena, s.input_bytes * MK_MAX_TOKENS * 2 * pass->threads);
    s.h_buffer = mk_arena_take(arena, s.h_bytes * pass->capacity * (pass->top_k + 1));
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
    int64_t begin, end;              /* the batches that take the second loop */
};

static void prepare_tokens(const void *context, struct mk_range range) {
    const struct mk_pass *pass = context;
    const struct mk_fused_scratch *s = pass->scratch;
    int64_t hidden = s->x.columns;
    for (int64_t t = range.begin; t < range.end; t++) {
        s->starts[t] = mk_initial_sum(pass->x + t * hidden, hidden);
        mk_activations_set(&pass->layer->settings, &s->x, t, pass->x + t * hidden);
    }
}

static void prepare_partial_tokens(const void *context, struct mk_range range) {
    const struct mk_pass *pass = context;
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_partial *partial = pass->partial;
    for (int64_t t = range.begin; t < range.end; t++) {
        int64_t remote = t - partial->own_tokens;
        if (remote >= 0) partial->unpack(pass->layer, partial->remote_tokens[remote], &s->x, t);
        else mk_activations_set(&pass->layer->settings, &s->x, t, pass->x + t * s->x.columns);
    }
}

static const struct mk_packed *packed(const struct mk_pass *pass, const struct mk_batch *batch,
                                      moekit_projection projection) {
    return &mk_expert_weights(pass->layer, batch->expert, projection)->packed;
}

static int64_t first_h_row(const struct mk_pass *pass, const struct mk_batch *batch) {
    return batch->first - (mk_batch_kind(pass, batch) == MK_SHARED ? pass->routed_requests : 0);
}

/* bf16 precision applies the routing weight before the down projection, unless that has a bias,
 * which the weight would then miss. */
static bool weights_before_down(const struct mk_pass *pass, const struct mk_batch *batch) {
    return pass->layer->settings.precision == MOEKIT_PRECISION_BF16 &&
           !packed(pass, batch, MOEKIT_DOWN)->bias;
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
    bool apply_weight = weights_before_down(pass, batch);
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
            mk_activations_write(&pass->layer->settings, rows, first_h_row(pass, batch) + t, column,
                                 count, h);
        }
    }
}

static void gate_up_kblocks(const struct mk_pass *pass, const struct mk_batch *batch, int64_t begin,
                            int64_t end, int thread) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_settings *settings = &pass->layer->settings;
    const struct mk_gating *gating = &pass->layer->kinds[mk_batch_kind(pass, batch)].gating;
    int first = gating->curve == MK_CURVE_RELU_SQUARED ? MOEKIT_UP : MOEKIT_GATE;
    struct mk_operand operands[2];
    for (int p = first; p <= MOEKIT_UP; p++)
        mk_operand_bind(&operands[p], settings, packed(pass, batch, p), &s->x, pass->sorted_tokens,
                        batch->first, batch->count,
                        s->input_buffer + (2 * thread + p) * s->input_bytes * MK_MAX_TOKENS);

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
        }
        settings->kernels.activate(gating, (float *)sums[first], (float *)sums[MOEKIT_UP],
                                   panels * batch->count * MK_PANEL, (float *)sums[MOEKIT_UP]);
        write_h(pass, batch, kblock, panels, sums[MOEKIT_UP]);
    }
}

static void bind_down(const struct mk_pass *pass, const struct mk_batch *batch,
                      struct mk_operand *down) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_settings *settings = &pass->layer->settings;
    const struct mk_activations *h = &s->h[mk_batch_kind(pass, batch)];
    int64_t first = first_h_row(pass, batch);
    for (int64_t t = 0; t < batch->count; t++) mk_activations_finish(settings, h, first + t);
    mk_operand_bind(down, settings, packed(pass, batch, MOEKIT_DOWN), h, NULL, first, batch->count,
                    s->h_buffer + batch->first * s->h_bytes);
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
        struct handover *handover = &s->handovers[batch];
        if (atomic_fetch_sub(&handover->kblocks_left, end - begin) == end - begin)
            bind_down(pass, &pass->batches[batch], &handover->down);
        unit += end - begin;
    }
}

static void add_batch(const struct wave *wave, const struct mk_batch *batch,
                      struct mk_range panels) {
    const struct mk_pass *pass = wave->pass;
    const struct mk_fused_scratch *s = pass->scratch;
    const int32_t *rows = pass->sorted_sums + batch->first;
    int64_t row_count = mk_sum_count(pass, pass->tokens);
    const float *weights = pass->sorted_weights + batch->first;
    bool already_weighted = weights_before_down(pass, batch);
    const struct mk_operand *operand = &s->handovers[batch - pass->batches].down;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        mk_panel_sums *totals = s->totals + panel * row_count;
        for (int64_t t = 0; t < batch->count; t++) __builtin_prefetch(totals[rows[t]]);
        if (panel + 1 == panels.end && batch + 1 < pass->batches + wave->end)
            mk_prefetch_panel(packed(pass, batch + 1, MOEKIT_DOWN), panels.begin);
        mk_multiply_panel(operand, panel, sums);
        pass->layer->settings.kernels.accumulate(sums, already_weighted ? NULL : weights, rows,
                                                 batch->count, totals);
    }
}

static void write_output(const struct mk_pass *pass, struct mk_range panels) {
    const struct mk_fused_scratch *s = pass->scratch;
    int64_t hidden = pass->layer->info.hidden;
    int64_t end = mk_min(hidden, panels.end * MK_PANEL);
    for (int64_t t = 0; t < pass->tokens; t++) {
        float *y = pass->y + t * hidden;
        for (int64_t panel = panels.begin; panel < panels.end; panel++)
            memcpy(y + panel * MK_PANEL, s->totals[panel * pass->tokens + t],
                   mk_min(MK_PANEL, end - panel * MK_PANEL) * sizeof(float));
        mk_finish_sums(pass->layer, y + panels.begin * MK_PANEL, end - panels.begin * MK_PANEL);
    }
}

static void write_sums(const struct mk_pass *pass, struct mk_range panels) {
    const struct mk_fused_scratch *s = pass->scratch;
    const struct mk_partial *partial = pass->partial;
    for (int64_t row = 0; row < partial->sum_count; row++)
        for (int64_t panel = panels.begin; panel < panels.end; panel++) {
            const float *totals = s->totals[panel * partial->sum_count + row];
            int64_t first = panel * MK_PANEL;
            int64_t count = mk_min(MK_PANEL, pass->layer->info.hidden - first);
            uint8_t *values = partial->sums[row].values;
            if (!partial->sums[row].narrow) {
                memcpy(values + first * sizeof *totals, totals, count * sizeof *totals);
                continue;
            }
            uint16_t halves[MK_PANEL];
            for (int i = 0; i < MK_PANEL; i++) halves[i] = mk_to_bf16(totals[i]);
            memcpy(values + first * sizeof *halves, halves, count * sizeof *halves);
        }
}

static void down_units(const void *context, struct mk_range range) {
    const struct wave *wave = context;
    const struct mk_pass *pass = wave->pass;
    const struct mk_fused_scratch *s = pass->scratch;
    int64_t rows = mk_sum_count(pass, pass->tokens);
    int64_t most = mk_max(FEWEST_PANELS, TOTALS_BYTES / (rows * sizeof(mk_panel_sums)));
    for (int64_t begin = range.begin; begin < range.end; begin += most) {
        struct mk_range panels = {begin, mk_min(begin + most, range.end), range.thread};
        for (int64_t panel = begin; wave->begin == 0 && panel < panels.end; panel++)
            for (int64_t row = 0; row < rows; row++)
                for (int i = 0; i < MK_PANEL; i++)
                    s->totals[panel * rows + row][i] = s->starts[row];
        for (int64_t i = wave->begin; i < wave->end; i++)
            add_batch(wave, &pass->batches[i], panels);
        if (wave->end == pass->batch_count)
            (pass->partial ? write_sums : write_output)(pass, panels);
    }
}

static moekit_status run_wave(const struct mk_lease *lease, const void *context,
                              moekit_error *error) {
    (void)error;
    const struct mk_pass *pass = context;
    const struct mk_fused_scratch *s = pass->scratch;
    struct wave wave = {pass, .begin = s->first_batches[lease->released],
                        .end = s->first_batches[lease->ready]};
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
    if (wave.begin < wave.end || pass->batch_count == 0)
        mk_parallel(pass->threads, down_unit_count(pass), down_units, &wave);
    return MOEKIT_OK;
}

moekit_status mk_fused_run(const struct mk_pass *pass, moekit_error *error) {
    struct mk_fused_scratch *s = pass->scratch;
    list_demands(pass);
    const struct mk_partial *partial = pass->partial;
    if (partial) memset(s->starts, 0, partial->sum_count * sizeof *s->starts);
    mk_parallel(mk_threads_for_tokens(pass->threads, pass->tokens), pass->tokens,
                partial ? prepare_partial_tokens : prepare_tokens, pass);
    return mk_lease_run(&s->lease, pass->tokens, run_wave, pass, error);
}
