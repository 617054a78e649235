#include "layer/rows.h"

/* The extra line keeps rows out of each other's cache sets. */
static int64_t float_stride(int64_t steps) {
    return steps * MK_STEP + MK_CACHE_LINE / sizeof(float);
}

static bool uses_integers(const struct mk_packed *w, const struct mk_engine *engine) {
    return engine->precision == MOEKIT_PRECISION_FAST && mk_is_integer(&w->layout);
}

void mk_needs_add(struct mk_needs *needs, const struct mk_packed *w,
                  const struct mk_engine *engine) {
    bool integers = uses_integers(w, engine);
    enum mk_form form = mk_form_for(&engine->kernels, &w->layout);
    if (integers) needs->forms |= 1U << form;
    needs->floats |= !integers || form >= MK_FORM_SUPERS || w->reordered;
    if (w->reordered)
        needs->reordered_steps =
            mk_max(needs->reordered_steps, mk_round_up(w->steps, MK_SUPER_STEPS));
}

int64_t mk_form_bytes(enum mk_form form, int64_t steps) {
    if (form == MK_FORM_STEPS) return steps * (int64_t)sizeof(struct mk_q8);
    if (form == MK_FORM_PAIRS) return steps * (int64_t)sizeof(struct mk_q8_pairs);
    int64_t bytes =
        form == MK_FORM_SUPERS ? sizeof(struct mk_q8_super) : sizeof(struct mk_q8_graded);
    return mk_ceil_div(steps, MK_SUPER_STEPS) * bytes;
}

struct mk_rows mk_rows_take(struct mk_arena *arena, struct mk_needs needs, int64_t rows,
                            int64_t columns) {
    struct mk_rows taken = {.columns = columns, .steps = mk_ceil_div(columns, MK_STEP)};
    if (needs.floats) taken.floats = MK_TAKE(arena, float, float_stride(taken.steps) * rows);
    for (int form = 0; form < MK_FORMS; form++)
        if (needs.forms >> form & 1)
            taken.forms[form] = mk_arena_take(arena, mk_form_bytes(form, taken.steps) * rows);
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

/* Into a row, from its step `first` on. A form that goes by blocks takes one block. */
static void quantize_steps(const struct mk_engine *engine, enum mk_form form, const float *x,
                           int64_t first, int64_t steps, void *row) {
    void *out = (uint8_t *)row + mk_form_bytes(form, first);
    if (form == MK_FORM_STEPS) engine->kernels.quantize(x, steps, out);
    else if (form == MK_FORM_PAIRS) engine->kernels.quantize_pairs(x, steps, out);
    else if (form == MK_FORM_SUPERS) engine->kernels.quantize_super(x, steps, out);
    else engine->kernels.quantize_graded(x, steps, out);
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
    for (int form = MK_FORM_STEPS; form <= MK_FORM_PAIRS; form++) {
        if (!rows->forms[form]) continue;
        void *out = mk_row_form(rows, form, row);
        quantize_steps(engine, form, values, first / MK_STEP, count / MK_STEP, out);
        if (!tail) continue;
        float padded[MK_STEP] = {0};
        memcpy(padded, values + count - tail, tail * sizeof(float));
        quantize_steps(engine, form, padded, (first + count) / MK_STEP, 1, out);
    }
}

void mk_rows_finish(const struct mk_engine *engine, const struct mk_rows *rows, int64_t row) {
    for (int form = MK_FORM_SUPERS; form < MK_FORMS; form++)
        for (int64_t step = 0; rows->forms[form] && step < rows->steps; step += MK_SUPER_STEPS)
            quantize_steps(engine, form, mk_row_floats(rows, row) + step * MK_STEP, step,
                           mk_min(MK_SUPER_STEPS, rows->steps - step),
                           mk_row_form(rows, form, row));
}

void mk_rows_set(const struct mk_engine *engine, const struct mk_rows *rows, int64_t row,
                 const float *values) {
    mk_rows_write(engine, rows, row, 0, rows->columns, values);
    mk_rows_finish(engine, rows, row);
}

static void reorder(const struct mk_engine *engine, const struct mk_packed *w, const float *x,
                    void *out) {
    float run[MK_SUPER];
    bool integers = uses_integers(w, engine);
    for (int64_t step = 0; step < w->steps; step += MK_SUPER_STEPS) {
        int64_t steps = mk_min(MK_SUPER_STEPS, w->steps - step);
        const int32_t *order = w->column_order + step * MK_STEP;
        float *floats = integers ? run : (float *)out + step * MK_STEP;
        for (int64_t i = 0; i < steps * MK_STEP; i++) floats[i] = order[i] < 0 ? 0 : x[order[i]];
        if (integers)
            quantize_steps(engine, mk_form_for(&engine->kernels, &w->layout), floats, step, steps,
                           out);
    }
}

void mk_bind(struct mk_operand *operand, const struct mk_engine *engine, const struct mk_packed *w,
             const struct mk_rows *rows, const int32_t *indices, int64_t first, int64_t tokens,
             void *reorder_room) {
    bool integers = uses_integers(w, engine);
    enum mk_form form = mk_form_for(&engine->kernels, &w->layout);
    operand->w = w;
    operand->kernel = integers ? engine->kernels.integer[w->coding] : engine->kernels.floating;
    operand->round = engine->precision == MOEKIT_PRECISION_BF16;
    operand->tokens = tokens;
    for (int64_t t = 0; t < tokens; t++) {
        int64_t row = indices ? indices[first + t] : first + t;
        if (integers && !w->reordered) {
            operand->x[t] = mk_row_form(rows, form, row);
            continue;
        }
        operand->x[t] = mk_row_floats(rows, row);
        if (!w->reordered) continue;
        int64_t bytes =
            integers ? mk_form_bytes(form, w->steps) : w->steps * MK_STEP * (int64_t)sizeof(float);
        void *reordered = (uint8_t *)reorder_room + t * bytes;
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
