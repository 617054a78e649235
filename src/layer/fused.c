/* The tuned pass, in two main steps.
 *
 * Gate and up: a unit is 32 rows of both for one batch. That is one step of the down projection's
 * input, so the unit also activates and quantises its results while they are in the cache. What
 * needs a whole row (scales over 256 columns, a column order) falls to whichever thread ends a
 * batch's last unit, so it takes no step of its own.
 *
 * Down and combine: a unit is 16 output columns for all tokens. It goes through the experts in
 * order and adds up in place, so no expert's output is stored and no sum depends on the threads.
 *
 * Experts that come from a disk arrive in waves. The first step takes each as it comes; the second
 * takes those that no earlier expert is still missing before. */
#include "base/threads.h"
#include "layer/pass.h"

/* The sums that a thread keeps going at once should stay in its second-level cache. */
enum { TOTALS_BYTES = 192 << 10, FEWEST_PANELS = 4 };

enum { STEP_PANELS = MK_STEP / MK_PANEL };

/* A batch's way from the first step to the second. */
struct handover {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t steps_left;
    struct mk_operand down;
};

struct scratch {
    struct mk_rows x, h[MK_CLASSES];
    float *starts;         /* [sums] */
    mk_panel_sums *totals; /* [panels, sums] */
    struct mk_claim claim;
    int64_t *first_batches;       /* of each demand, and the end of the last */
    int64_t *arrived;             /* batches */
    struct handover *handovers;   /* by batch */
    uint8_t *input_room;          /* to reorder columns: two operands' for each thread */
    uint8_t *h_room;              /* the same for each request */
    int64_t input_bytes, h_bytes; /* of one such row */
};

static int64_t down_unit_count(const struct mk_pass *pass) {
    return mk_ceil_div(pass->layer->info.hidden, MK_PANEL);
}

static void *take_scratch(const struct mk_pass *pass, struct mk_arena *arena) {
    const moekit_layer *layer = pass->layer;
    struct scratch *placed = MK_TAKE(arena, struct scratch, 1);
    struct scratch s = {.input_bytes = mk_reorder_bytes(layer->input_needs, 1)};
    s.x = mk_rows_take(arena, layer->input_needs, pass->capacity, layer->info.hidden);
    for (int c = 0; c < MK_CLASSES; c++) {
        const struct mk_expert_class *class = &layer->classes[c];
        int64_t rows = pass->capacity * (c == MK_SHARED ? pass->shared : pass->slots);
        s.h[c] = mk_rows_take(arena, class->needs, rows, class->width);
        s.h_bytes = mk_max(s.h_bytes, mk_reorder_bytes(class->needs, 1));
    }
    int64_t sums = mk_sum_count(pass, pass->capacity);
    s.starts = MK_TAKE(arena, float, sums);
    s.totals = MK_TAKE(arena, mk_panel_sums, down_unit_count(pass) * sums);
    s.claim = mk_layer_claim(layer, pass->threads);
    mk_claim_take(&s.claim, layer->info.experts, arena);
    s.first_batches = MK_TAKE(arena, int64_t, layer->info.experts + 2);
    s.arrived = MK_TAKE(arena, int64_t, mk_most_batches(pass));
    s.handovers = MK_TAKE(arena, struct handover, mk_most_batches(pass));
    s.input_room = mk_arena_take(arena, s.input_bytes * MK_MAX_TOKENS * 2 * pass->threads);
    s.h_room = mk_arena_take(arena, s.h_bytes * pass->capacity * (pass->slots + 1));
    if (placed) *placed = s;
    return placed;
}

static void list_demands(const struct mk_pass *pass) {
    struct scratch *s = pass->scratch;
    struct mk_claim *claim = &s->claim;
    claim->count = 0;
    for (int64_t i = 0; i < pass->batch_count; i++) {
        const struct mk_batch *batch = &pass->batches[i];
        if (i == 0 || batch->expert != batch[-1].expert) {
            s->first_batches[claim->count] = i;
            claim->demands[claim->count++] = (struct mk_demand){(int32_t)batch->expert, 0};
        }
        claim->demands[claim->count - 1].tokens += (int32_t)batch->count;
    }
    s->first_batches[claim->count] = pass->batch_count;
}

struct wave {
    const struct mk_pass *pass;
    int64_t arrived, routed_arrived; /* how many batches take the first step */
    int64_t begin, end;              /* the batches that take the second */
};

static void prepare_tokens(const void *context, struct mk_range range) {
    const struct mk_pass *pass = context;
    const struct scratch *s = pass->scratch;
    int64_t hidden = s->x.columns;
    for (int64_t t = range.begin; t < range.end; t++) {
        s->starts[t] = mk_starting_sum(pass->x + t * hidden, hidden);
        mk_rows_set(&pass->layer->engine, &s->x, t, pass->x + t * hidden);
    }
}

static void prepare_partial_tokens(const void *context, struct mk_range range) {
    const struct mk_pass *pass = context;
    const struct scratch *s = pass->scratch;
    const struct mk_partial *partial = pass->partial;
    for (int64_t t = range.begin; t < range.end; t++) {
        int64_t guest = t - partial->own_tokens;
        if (guest >= 0) partial->unpack(pass->layer, partial->guests[guest], &s->x, t);
        else mk_rows_set(&pass->layer->engine, &s->x, t, pass->x + t * s->x.columns);
    }
}

static const struct mk_packed *packed(const struct mk_pass *pass, const struct mk_batch *batch,
                                      moekit_projection projection) {
    return &mk_expert_weights(pass->layer, batch->expert, projection)->packed;
}

static int64_t first_h_row(const struct mk_pass *pass, const struct mk_batch *batch) {
    return batch->first - (mk_batch_class(pass, batch) == MK_SHARED ? pass->routed_requests : 0);
}

/* bf16 precision weighs before the down projection, unless that would miss its bias. */
static bool weighs_early(const struct mk_pass *pass, const struct mk_batch *batch) {
    return pass->layer->engine.precision == MOEKIT_PRECISION_BF16 &&
           !packed(pass, batch, MOEKIT_DOWN)->bias;
}

static int64_t steps_of(const struct mk_pass *pass, int class) {
    return mk_ceil_div(pass->layer->classes[class].width, MK_STEP);
}

/* Hands activated panels, [panel][token] from `first_step` on, to the down projection. */
static void write_h(const struct mk_pass *pass, const struct mk_batch *batch, int64_t first_step,
                    int64_t panels, mk_panel_sums *activated) {
    const struct scratch *s = pass->scratch;
    const struct mk_rows *rows = &s->h[mk_batch_class(pass, batch)];
    bool weigh = weighs_early(pass, batch);
    for (int64_t panel = 0; panel < panels; panel += STEP_PANELS) {
        int64_t column = first_step * MK_STEP + panel * MK_PANEL;
        int64_t count = mk_min(MK_STEP, rows->columns - column);
        for (int64_t t = 0; t < batch->count; t++) {
            float h[MK_STEP];
            for (int64_t i = 0; i * MK_PANEL < count; i++)
                memcpy(h + i * MK_PANEL, activated[(panel + i) * batch->count + t],
                       sizeof *activated);
            for (int64_t i = 0; weigh && i < count; i++)
                h[i] *= pass->sorted_weights[batch->first + t];
            mk_rows_write(&pass->layer->engine, rows, first_h_row(pass, batch) + t, column, count,
                          h);
        }
    }
}

static void gate_up_steps(const struct mk_pass *pass, const struct mk_batch *batch, int64_t begin,
                          int64_t end, int thread) {
    const struct scratch *s = pass->scratch;
    const struct mk_engine *engine = &pass->layer->engine;
    const struct mk_gating *gating = &pass->layer->classes[mk_batch_class(pass, batch)].gating;
    int first = gating->curve == MK_CURVE_RELU_SQUARED ? MOEKIT_UP : MOEKIT_GATE;
    struct mk_operand operands[2];
    for (int p = first; p <= MOEKIT_UP; p++)
        mk_bind(&operands[p], engine, packed(pass, batch, p), &s->x, pass->sorted_tokens,
                batch->first, batch->count,
                s->input_room + (2 * thread + p) * s->input_bytes * MK_MAX_TOKENS);

    /* Few tokens leave room to stay with one matrix for long, which keeps its streams running. */
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[2][STEP_PANELS * MK_MAX_TOKENS];
    int64_t run = MK_MAX_TOKENS / batch->count;
    for (int64_t step = begin; step < end; step += run) {
        int64_t panel = step * STEP_PANELS;
        int64_t panels =
            mk_min(mk_min(step + run, end) * STEP_PANELS, operands[first].w->panels) - panel;
        for (int p = first; p <= MOEKIT_UP; p++) {
            if (step == begin) mk_prefetch_panel(operands[p].w, panel);
            for (int64_t i = 0; i < panels; i++)
                mk_multiply_panel(&operands[p], panel + i, sums[p] + i * batch->count);
        }
        engine->kernels.activate(gating, (float *)sums[first], (float *)sums[MOEKIT_UP],
                                 panels * batch->count * MK_PANEL, (float *)sums[MOEKIT_UP]);
        write_h(pass, batch, step, panels, sums[MOEKIT_UP]);
    }
}

static void bind_down(const struct mk_pass *pass, const struct mk_batch *batch,
                      struct mk_operand *down) {
    const struct scratch *s = pass->scratch;
    const struct mk_engine *engine = &pass->layer->engine;
    const struct mk_rows *h = &s->h[mk_batch_class(pass, batch)];
    int64_t first = first_h_row(pass, batch);
    for (int64_t t = 0; t < batch->count; t++) mk_rows_finish(engine, h, first + t);
    mk_bind(down, engine, packed(pass, batch, MOEKIT_DOWN), h, NULL, first, batch->count,
            s->h_room + batch->first * s->h_bytes);
}

static int64_t gate_up_unit_count(const struct wave *wave) {
    return wave->routed_arrived * steps_of(wave->pass, MK_ROUTED) +
           (wave->arrived - wave->routed_arrived) * steps_of(wave->pass, MK_SHARED);
}

static void gate_up_units(const void *context, struct mk_range range) {
    const struct wave *wave = context;
    const struct mk_pass *pass = wave->pass;
    const struct scratch *s = pass->scratch;
    int64_t routed_units = wave->routed_arrived * steps_of(pass, MK_ROUTED);
    for (int64_t unit = range.begin; unit < range.end;) {
        bool shared = unit >= routed_units;
        int64_t steps = steps_of(pass, shared ? MK_SHARED : MK_ROUTED);
        int64_t index = shared ? unit - routed_units : unit;
        int64_t begin = index % steps;
        int64_t end = mk_min(steps, begin + range.end - unit);
        int64_t batch = s->arrived[(shared ? wave->routed_arrived : 0) + index / steps];
        gate_up_steps(pass, &pass->batches[batch], begin, end, range.thread);
        struct handover *handover = &s->handovers[batch];
        if (atomic_fetch_sub(&handover->steps_left, end - begin) == end - begin)
            bind_down(pass, &pass->batches[batch], &handover->down);
        unit += end - begin;
    }
}

static void add_batch(const struct wave *wave, const struct mk_batch *batch,
                      struct mk_range panels) {
    const struct mk_pass *pass = wave->pass;
    const struct scratch *s = pass->scratch;
    const int32_t *rows = pass->sorted_sums + batch->first;
    int64_t row_count = mk_sum_count(pass, pass->tokens);
    const float *weights = pass->sorted_weights + batch->first;
    bool weighed = weighs_early(pass, batch);
    const struct mk_operand *operand = &s->handovers[batch - pass->batches].down;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        mk_panel_sums *totals = s->totals + panel * row_count;
        for (int64_t t = 0; t < batch->count; t++) __builtin_prefetch(totals[rows[t]]);
        if (panel + 1 == panels.end && batch + 1 < pass->batches + wave->end)
            mk_prefetch_panel(packed(pass, batch + 1, MOEKIT_DOWN), panels.begin);
        mk_multiply_panel(operand, panel, sums);
        pass->layer->engine.kernels.accumulate(sums, weighed ? NULL : weights, rows, batch->count,
                                               totals);
    }
}

static void write_output(const struct mk_pass *pass, struct mk_range panels) {
    const struct scratch *s = pass->scratch;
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
    const struct scratch *s = pass->scratch;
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
    const struct scratch *s = pass->scratch;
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

static moekit_status run_wave(const struct mk_claim *claim, const void *context,
                              moekit_error *error) {
    (void)error;
    const struct mk_pass *pass = context;
    const struct scratch *s = pass->scratch;
    struct wave wave = {pass, .begin = s->first_batches[claim->released],
                        .end = s->first_batches[claim->ready]};
    for (int64_t i = 0; i < claim->arrival_count; i++) {
        const int64_t *first = &s->first_batches[claim->arrivals[i]];
        for (int64_t batch = first[0]; batch < first[1]; batch++) {
            s->arrived[wave.arrived++] = batch;
            wave.routed_arrived += batch < pass->routed_batches;
            atomic_init(&s->handovers[batch].steps_left,
                        steps_of(pass, mk_batch_class(pass, &pass->batches[batch])));
        }
    }
    mk_parallel(pass->threads, gate_up_unit_count(&wave), gate_up_units, &wave);
    if (wave.begin < wave.end || pass->batch_count == 0)
        mk_parallel(pass->threads, down_unit_count(pass), down_units, &wave);
    return MOEKIT_OK;
}

static moekit_status run(const struct mk_pass *pass, moekit_error *error) {
    struct scratch *s = pass->scratch;
    list_demands(pass);
    const struct mk_partial *partial = pass->partial;
    if (partial) memset(s->starts, 0, partial->sum_count * sizeof *s->starts);
    mk_parallel(mk_threads_for_tokens(pass->threads, pass->tokens), pass->tokens,
                partial ? prepare_partial_tokens : prepare_tokens, pass);
    return mk_claim_run(&s->claim, pass->tokens, run_wave, pass, error);
}

const struct mk_method mk_fused_method = {take_scratch, run};
