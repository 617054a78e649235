#include "layer/rows.h"

/* The extra line keeps rows out of each other's cache sets. */
static int64_t float_stride(int64_t steps) {
    return steps * MK_STEP + MK_CACHE_LINE / sizeof(float);
}

static int64_t super_count(const struct mk_rows *rows) {
    return mk_ceil_div(rows->steps, MK_SUPER_STEPS);
}

static bool uses_integers(const struct mk_packed *w, moekit_precision precision) {
    return precision == MOEKIT_PRECISION_FAST && mk_is_integer(&w->layout);
}

void mk_needs_add(struct mk_needs *needs, const struct mk_packed *w, moekit_precision precision) {
    bool integers = uses_integers(w, precision);
    bool supers = integers && mk_is_two_level(&w->layout);
    needs->supers |= supers;
    needs->integers |= integers && !supers;
    needs->floats |= !integers || supers || w->reordered;
    if (w->reordered) needs->reordered_steps = mk_max(needs->reordered_steps, w->steps);
}

struct mk_rows mk_rows_take(struct mk_arena *arena, struct mk_needs needs, int64_t rows,
                            int64_t columns) {
    struct mk_rows taken = {.columns = columns, .steps = mk_ceil_div(columns, MK_STEP)};
    if (needs.floats) taken.floats = MK_TAKE(arena, float, float_stride(taken.steps) * rows);
    if (needs.integers) taken.integers = MK_TAKE(arena, struct mk_q8, taken.steps * rows);
    if (needs.supers) taken.supers = MK_TAKE(arena, struct mk_q8_super, super_count(&taken) * rows);
    return taken;
}

int64_t mk_row_bytes(struct mk_needs needs, int64_t columns) {
    struct mk_arena arena = {0};
    mk_rows_take(&arena, needs, 1, columns);
    return arena.used;
}

float *mk_row_floats(const struct mk_rows *rows, int64_t row) {
    return rows->floats + row * float_stride(rows->steps);
}

void mk_rows_pad(const struct mk_rows *rows, int64_t row) {
    memset(mk_row_floats(rows, row) + rows->columns, 0,
           (rows->steps * MK_STEP - rows->columns) * sizeof(float));
}

void mk_rows_write(const struct mk_engine *engine, const struct mk_rows *rows, int64_t row,
                   int64_t first, int64_t count, const float *values) {
    int64_t tail = count % MK_STEP;
    if (rows->floats) {
        float *floats = mk_row_floats(rows, row) + first;
        if (engine->precision == MOEKIT_PRECISION_BF16)
            for (int64_t i = 0; i < count; i++) floats[i] = mk_round_bf16(values[i]);
        else memcpy(floats, values, count * sizeof(float));
        if (tail) mk_rows_pad(rows, row);
    }
    if (!rows->integers) return;
    struct mk_q8 *steps = rows->integers + row * rows->steps + first / MK_STEP;
    engine->kernels.quantize(values, count / MK_STEP, steps);
    if (tail) {
        float padded[MK_STEP] = {0};
        memcpy(padded, values + count - tail, tail * sizeof(float));
        engine->kernels.quantize(padded, 1, steps + count / MK_STEP);
    }
}

void mk_rows_finish(const struct mk_engine *engine, const struct mk_rows *rows, int64_t row) {
    for (int64_t i = 0; rows->supers && i < super_count(rows); i++)
        engine->kernels.quantize_super(mk_row_floats(rows, row) + i * MK_SUPER,
                                       mk_min(MK_SUPER_STEPS, rows->steps - i * MK_SUPER_STEPS),
                                       rows->supers + row * super_count(rows) + i);
}

void mk_rows_set(const struct mk_engine *engine, const struct mk_rows *rows, int64_t row,
                 const float *values) {
    mk_rows_write(engine, rows, row, 0, rows->columns, values);
    mk_rows_finish(engine, rows, row);
}

static void reorder(const struct mk_engine *engine, const struct mk_packed *w, const float *x,
                    void *out) {
    enum { RUN = 8 };
    float run[RUN * MK_STEP];
    bool integers = uses_integers(w, engine->precision);
    for (int64_t step = 0; step < w->steps; step += RUN) {
        int64_t steps = mk_min(RUN, w->steps - step);
        const int32_t *order = w->column_order + step * MK_STEP;
        float *floats = integers ? run : (float *)out + step * MK_STEP;
        for (int64_t i = 0; i < steps * MK_STEP; i++) floats[i] = order[i] < 0 ? 0 : x[order[i]];
        if (integers) engine->kernels.quantize(floats, steps, (struct mk_q8 *)out + step);
    }
}

void mk_bind(struct mk_operand *operand, const struct mk_engine *engine, const struct mk_packed *w,
             const struct mk_rows *rows, const int32_t *indices, int64_t first, int64_t tokens,
             void *reorder_room) {
    bool integers = uses_integers(w, engine->precision);
    operand->w = w;
    operand->kernel = integers ? engine->kernels.integer[w->coding] : engine->kernels.floating;
    operand->round = engine->precision == MOEKIT_PRECISION_BF16;
    operand->tokens = tokens;
    for (int64_t t = 0; t < tokens; t++) {
        int64_t row = indices ? indices[first + t] : first + t;
        if (integers && !w->reordered) {
            operand->x[t] = mk_is_two_level(&w->layout)
                                ? (void *)(rows->supers + row * super_count(rows))
                                : (void *)(rows->integers + row * rows->steps);
            continue;
        }
        operand->x[t] = mk_row_floats(rows, row);
        if (!w->reordered) continue;
        int64_t step_bytes = integers ? sizeof(struct mk_q8) : MK_STEP * sizeof(float);
        void *reordered = (uint8_t *)reorder_room + t * w->steps * step_bytes;
        reorder(engine, w, operand->x[t], reordered);
        operand->x[t] = reordered;
    }
}

void mk_multiply_panel(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums) {
    const struct mk_packed *w = operand->w;
    int64_t count = operand->tokens * MK_PANEL;
    float *all = (float *)sums;
    float factor = w->factor;
    operand->kernel(w, panel, operand->x, operand->tokens, sums);
    for (int64_t i = 0; factor != 1 && i < count; i++) all[i] *= factor;
    for (int64_t t = 0; w->bias && t < operand->tokens; t++)
        for (int i = 0; i < MK_PANEL; i++) sums[t][i] += w->bias[panel * MK_PANEL + i];
    for (int64_t i = 0; operand->round && i < count; i++) all[i] = mk_round_bf16(all[i]);
}
