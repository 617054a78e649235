#include "matmul/activations.h"

#include "matmul/codebooks.h"
#include "threads/parallel.h"

/* One extra cache line per row keeps neighbouring rows out of each other's cache sets. */
static int64_t float_stride(int64_t kblocks) {
    return kblocks * MK_KBLOCK + MK_CACHE_LINE / sizeof(float);
}

/* bf16 precision rounds no weight, so its dot products take only those that bf16 holds exactly. */
static bool suits_bf16_dots(const struct mk_packed *w) {
    if (w->layout.values == MK_BFLOAT16) return w->layout.scaling == MK_SCALE_NONE;
    return w->layout.values == MK_FLOAT8 && mk_scales_cover(w, MK_KBLOCK);
}

static enum mk_variant_id variant_for(const struct mk_settings *settings,
                                      const struct mk_packed *w) {
    return settings->precision == MOEKIT_PRECISION_FINE ? mk_fine_variant(w) : w->variant;
}

const struct mk_cpu_kernel *mk_kernel_for(const struct mk_settings *settings,
                                          const struct mk_packed *w) {
    const struct mk_kernels *kernels = &settings->kernels;
    /* mk_packed_check() refuses integers that have no variant before anything multiplies them. */
    if (mk_quantizes_activations(settings->precision) && w->variant != MK_NO_VARIANT)
        return &kernels->integer[variant_for(settings, w)];
    if (settings->precision == MOEKIT_PRECISION_BF16 && kernels->bf16.run && suits_bf16_dots(w))
        return &kernels->bf16;
    if (mk_quantizes_activations(settings->precision) && kernels->split_bf16.run &&
        suits_bf16_dots(w))
        return &kernels->split_bf16;
    return &kernels->floating;
}

/* Such a form is packed from a whole row of floats, and not piece by piece. */
static bool spans_kblocks(enum mk_form form) { return mk_form_blocks[form].kblocks > 1; }

void mk_input_needs_add(struct mk_input_needs *needs, const struct mk_packed *w,
                        const struct mk_settings *settings) {
    const struct mk_cpu_kernel *kernel = mk_kernel_for(settings, w);
    enum mk_form form = kernel->form;
    if (kernel->spaced_from)
        needs->gathered_bytes = mk_max(needs->gathered_bytes, mk_form_stride(form, w->kblocks));
    if (form != MK_FORM_FLOATS) needs->forms |= 1U << form;
    needs->floats |= form == MK_FORM_FLOATS || spans_kblocks(form) || w->reordered;
    if (w->reordered)
        needs->reordered_kblocks =
            mk_max(needs->reordered_kblocks, mk_round_up(w->kblocks, MK_SUPER_KBLOCKS));
}

int64_t mk_form_bytes(enum mk_form form, int64_t kblocks) {
    if (form == MK_FORM_FLOATS) return kblocks * MK_KBLOCK * (int64_t)sizeof(float);
    int64_t blocks = spans_kblocks(form) ? mk_ceil_div(kblocks, MK_SUPER_KBLOCKS) : kblocks;
    return blocks * mk_form_blocks[form].bytes;
}

struct mk_activations mk_activations_take(struct mk_arena *arena, struct mk_input_needs needs,
                                          int64_t rows, int64_t columns) {
    struct mk_activations taken = {.columns = columns, .kblocks = mk_ceil_div(columns, MK_KBLOCK)};
    if (needs.floats) taken.floats = MK_TAKE(arena, float, float_stride(taken.kblocks) * rows);
    for (int form = 0; form < MK_FORMS; form++)
        if (needs.forms >> form & 1)
            taken.forms[form] = mk_arena_take(arena, mk_form_stride(form, taken.kblocks) * rows);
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

/* Packs into a row, from its K-block `first` on. */
static void pack(const struct mk_settings *settings, enum mk_form form, const float *x,
                 int64_t first, int64_t kblocks, void *row) {
    settings->kernels.pack[form](x, kblocks, (uint8_t *)row + mk_form_bytes(form, first));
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
    for (int form = 0; form < MK_FORMS; form++) {
        if (!rows->forms[form] || spans_kblocks(form)) continue;
        void *out = mk_activation_form(rows, form, row);
        pack(settings, form, values, first / MK_KBLOCK, count / MK_KBLOCK, out);
        if (!tail) continue;
        float padded[MK_KBLOCK] = {0};
        memcpy(padded, values + count - tail, tail * sizeof(float));
        pack(settings, form, padded, (first + count) / MK_KBLOCK, 1, out);
    }
}

void mk_activations_finish(const struct mk_settings *settings, const struct mk_activations *rows,
                           int64_t row) {
    for (int form = 0; form < MK_FORMS; form++) {
        if (!rows->forms[form] || !spans_kblocks(form)) continue;
        for (int64_t kblock = 0; kblock < rows->kblocks; kblock += MK_SUPER_KBLOCKS)
            pack(settings, form, mk_activation_floats(rows, row) + kblock * MK_KBLOCK, kblock,
                 mk_min(MK_SUPER_KBLOCKS, rows->kblocks - kblock),
                 mk_activation_form(rows, form, row));
    }
}

void mk_activations_set(const struct mk_settings *settings, const struct mk_activations *rows,
                        int64_t row, const float *values) {
    mk_activations_write(settings, rows, row, 0, rows->columns, values);
    mk_activations_finish(settings, rows, row);
}

static void reorder(const struct mk_settings *settings, const struct mk_packed *w,
                    enum mk_form form, const float *x, void *out) {
    float run[MK_SUPERBLOCK];
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        int64_t kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - kblock);
        const int32_t *order = w->column_order + kblock * MK_KBLOCK;
        float *floats = form == MK_FORM_FLOATS ? (float *)out + kblock * MK_KBLOCK : run;
        for (int64_t i = 0; i < kblocks * MK_KBLOCK; i++)
            floats[i] = order[i] < 0 ? 0 : x[order[i]];
        if (form != MK_FORM_FLOATS) pack(settings, form, floats, kblock, kblocks, out);
    }
}

static void gather(struct mk_operand *operand, uint8_t *buffer) {
    enum mk_form form = operand->kernel->form;
    int64_t bytes = mk_form_bytes(form, operand->w->kblocks);
    int64_t stride = mk_form_stride(form, operand->w->kblocks);
    for (int64_t t = 0; t < operand->tokens; t++)
        operand->x[t] = memcpy(buffer + t * stride, operand->x[t], bytes);
}

void mk_operand_bind(struct mk_operand *operand, const struct mk_settings *settings,
                     const struct mk_packed *w, const struct mk_activations *rows,
                     const int32_t *indices, int64_t first, int64_t tokens, void *reorder_buffer) {
    operand->w = w;
    operand->kernel = mk_kernel_for(settings, w);
    operand->expand = settings->kernels.expand;
    operand->variant = variant_for(settings, w);
    operand->round = settings->precision == MOEKIT_PRECISION_BF16;
    operand->tokens = tokens;
    enum mk_form form = operand->kernel->form;
    for (int64_t t = 0; t < tokens; t++) {
        int64_t row = indices ? indices[first + t] : first + t;
        if (w->reordered) {
            void *reordered = (uint8_t *)reorder_buffer + t * mk_form_bytes(form, w->kblocks);
            reorder(settings, w, form, mk_activation_floats(rows, row), reordered);
            operand->x[t] = reordered;
        } else if (form == MK_FORM_FLOATS) operand->x[t] = mk_activation_floats(rows, row);
        else operand->x[t] = mk_activation_form(rows, form, row);
    }
    int spaced_from = operand->kernel->spaced_from;
    if (indices && !w->reordered && spaced_from && tokens >= spaced_from)
        gather(operand, reorder_buffer);
}

bool mk_operand_share(struct mk_operand *operand, const struct mk_settings *settings,
                      const struct mk_packed *w, const struct mk_operand *other) {
    if (w->reordered || other->w->reordered || mk_kernel_for(settings, w) != other->kernel)
        return false;
    *operand = *other;
    operand->w = w;
    operand->variant = variant_for(settings, w);
    return true;
}

static void run_kernel(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums) {
    const struct mk_packed *w = operand->w;
    if (w->codebook) {
        mk_multiply_codebook(operand, panel, sums);
    } else if (operand->variant == w->variant) {
        operand->kernel->run(w, panel, operand->x, operand->tokens, sums);
    } else {
        struct mk_packed relabelled = *w;
        relabelled.variant = operand->variant;
        operand->kernel->run(&relabelled, panel, operand->x, operand->tokens, sums);
    }
}

void mk_multiply_panel(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums) {
    const struct mk_packed *w = operand->w;
    int64_t count = operand->tokens * MK_PANEL;
    float *all = (float *)sums;
    float factor = w->factor;
    if (operand->kernel->begin) mk_set_up_task(operand->kernel->begin, operand->kernel->end);
    run_kernel(operand, panel, sums);
    for (int64_t i = 0; factor != 1 && i < count; i++) all[i] *= factor;
    for (int64_t t = 0; w->bias && t < operand->tokens; t++)
        for (int i = 0; i < MK_PANEL; i++) sums[t][i] += w->bias[panel * MK_PANEL + i];
    for (int64_t i = 0; operand->round && i < count; i++) all[i] = mk_round_bf16(all[i]);
}
