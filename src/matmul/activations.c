#include "matmul/activations.h"

/* One extra cache line per row keeps neighbouring rows out of each other's cache sets. */
static int64_t float_stride(int64_t kblocks) {
    return kblocks * MK_KBLOCK + MK_CACHE_LINE / sizeof(float);
}

static bool uses_integers(const struct mk_packed *w, const struct mk_settings *settings) {
    return settings->precision == MOEKIT_PRECISION_FAST && mk_is_integer(&w->layout);
}

void mk_input_needs_add(struct mk_input_needs *needs, const struct mk_packed *w,
                        const struct mk_settings *settings) {
    bool integers = uses_integers(w, settings);
    enum mk_form form = mk_form_for(&settings->kernels, &w->layout);
    if (integers) needs->forms |= 1U << form;
    needs->floats |= !integers || form >= MK_FORM_SUPERBLOCKS || w->reordered;
    if (w->reordered)
        needs->reordered_kblocks =
            mk_max(needs->reordered_kblocks, mk_round_up(w->kblocks, MK_SUPER_KBLOCKS));
}

int64_t mk_form_bytes(enum mk_form form, int64_t kblocks) {
    if (form == MK_FORM_KBLOCKS) return kblocks * (int64_t)sizeof(struct mk_q8);
    if (form == MK_FORM_PAIRS) return kblocks * (int64_t)sizeof(struct mk_q8_pairs);
    int64_t bytes = form == MK_FORM_SUPERBLOCKS ? sizeof(struct mk_q8_superblock)
                                                : sizeof(struct mk_q8_subscaled);
    return mk_ceil_div(kblocks, MK_SUPER_KBLOCKS) * bytes;
}

struct mk_activations mk_activations_take(struct mk_arena *arena, struct mk_input_needs needs,
                                          int64_t rows, int64_t columns) {
    struct mk_activations taken = {.columns = columns, .kblocks = mk_ceil_div(columns, MK_KBLOCK)};
    if (needs.floats) taken.floats = MK_TAKE(arena, float, float_stride(taken.kblocks) * rows);
    for (int form = 0; form < MK_FORMS; form++)
        if (needs.forms >> form & 1)
            taken.forms[form] = mk_arena_take(arena, mk_form_bytes(form, taken.kblocks) * rows);
    return taken;
}

int64_t mk_activation_bytes(struct mk_input_needs needs, int64_t columns) {
    struct mk_arena arena = {0};
    mk_activations_take(&arena, needs, 1, columns);
    return arena.used;
}

float *mk_activation_floats(const struct mk_activations *rows, int64_t row) {
    return rows->floats + row * float_stride(rows->kblocks);
}

void mk_activations_pad(const struct mk_activations *rows, int64_t row) {
    memset(mk_activation_floats(rows, row) + rows->columns, 0,
           (rows->kblocks * MK_KBLOCK - rows->columns) * sizeof(float));
}

/* Quantises into a row, from its K-block `first` on. The forms with a scale per super-block take
 * one super-block per call. */
static void quantize_kblocks(const struct mk_settings *settings, enum mk_form form, const float *x,
                             int64_t first, int64_t kblocks, void *row) {
    void *out = (uint8_t *)row + mk_form_bytes(form, first);
    if (form == MK_FORM_KBLOCKS) settings->kernels.quantize(x, kblocks, out);
    else if (form == MK_FORM_PAIRS) settings->kernels.quantize_pairs(x, kblocks, out);
    else if (form == MK_FORM_SUPERBLOCKS) settings->kernels.quantize_superblock(x, kblocks, out);
    else settings->kernels.quantize_subscaled(x, kblocks, out);
}

void mk_activations_write(const struct mk_settings *settings, const struct mk_activations *rows,
                          int64_t row, int64_t first, int64_t count, const float *values) {
    int64_t tail = count % MK_KBLOCK;
    if (rows->floats) {
        float *floats = mk_activation_floats(rows, row) + first;
        if (settings->precision == MOEKIT_PRECISION_BF16)
            for (int64_t i = 0; i < count; i++) floats[i] = mk_round_bf16(values[i]);
        else memcpy(floats, values, count * sizeof(float));
        if (tail) mk_activations_pad(rows, row);
    }
    for (int form = MK_FORM_KBLOCKS; form <= MK_FORM_PAIRS; form++) {
        if (!rows->forms[form]) continue;
        void *out = mk_activation_form(rows, form, row);
        quantize_kblocks(settings, form, values, first / MK_KBLOCK, count / MK_KBLOCK, out);
        if (!tail) continue;
        float padded[MK_KBLOCK] = {0};
        memcpy(padded, values + count - tail, tail * sizeof(float));
        quantize_kblocks(settings, form, padded, (first + count) / MK_KBLOCK, 1, out);
    }
}

void mk_activations_finish(const struct mk_settings *settings, const struct mk_activations *rows,
                           int64_t row) {
    for (int form = MK_FORM_SUPERBLOCKS; form < MK_FORMS; form++)
        for (int64_t kblock = 0; rows->forms[form] && kblock < rows->kblocks;
             kblock += MK_SUPER_KBLOCKS)
            quantize_kblocks(settings, form, mk_activation_floats(rows, row) + kblock * MK_KBLOCK,
                             kblock, mk_min(MK_SUPER_KBLOCKS, rows->kblocks - kblock),
                             mk_activation_form(rows, form, row));
}

void mk_activations_set(const struct mk_settings *settings, const struct mk_activations *rows,
                        int64_t row, const float *values) {
    mk_activations_write(settings, rows, row, 0, rows->columns, values);
    mk_activations_finish(settings, rows, row);
}

static void reorder(const struct mk_settings *settings, const struct mk_packed *w, const float *x,
                    void *out) {
    float run[MK_SUPERBLOCK];
    bool integers = uses_integers(w, settings);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        int64_t kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - kblock);
        const int32_t *order = w->column_order + kblock * MK_KBLOCK;
        float *floats = integers ? run : (float *)out + kblock * MK_KBLOCK;
        for (int64_t i = 0; i < kblocks * MK_KBLOCK; i++)
            floats[i] = order[i] < 0 ? 0 : x[order[i]];
        if (integers)
            quantize_kblocks(settings, mk_form_for(&settings->kernels, &w->layout), floats, kblock,
                             kblocks, out);
    }
}

void mk_operand_bind(struct mk_operand *operand, const struct mk_settings *settings,
                     const struct mk_packed *w, const struct mk_activations *rows,
                     const int32_t *indices, int64_t first, int64_t tokens, void *reorder_buffer) {
    bool integers = uses_integers(w, settings);
    enum mk_form form = mk_form_for(&settings->kernels, &w->layout);
    operand->w = w;
    operand->kernel = integers ? settings->kernels.integer[w->variant] : settings->kernels.floating;
    operand->round = settings->precision == MOEKIT_PRECISION_BF16;
    operand->tokens = tokens;
    for (int64_t t = 0; t < tokens; t++) {
        int64_t row = indices ? indices[first + t] : first + t;
        if (integers && !w->reordered) {
            operand->x[t] = mk_activation_form(rows, form, row);
            continue;
        }
        operand->x[t] = mk_activation_floats(rows, row);
        if (!w->reordered) continue;
        int64_t bytes = integers ? mk_form_bytes(form, w->kblocks)
                                 : w->kblocks * MK_KBLOCK * (int64_t)sizeof(float);
        void *reordered = (uint8_t *)reorder_buffer + t * bytes;
        reorder(settings, w, operand->x[t], reordered);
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
