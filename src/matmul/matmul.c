#include "matmul/matmul.h"

#include "base/vectors.h"
#include "matmul/activations.h"
#include "matmul/reference.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

/* A router has too few rows to give many threads a panel each. Its columns are therefore cut into
 * slices too (split-K), to make this many units of work. The cuts depend only on its shape, so the
 * bits do not depend on the number of threads. */
enum { SLICED_UNITS = 64 };

struct matmul {
    const struct mk_settings *settings;
    int threads;
    const struct mk_packed *w;
    int64_t slices;
    struct mk_input_needs needs;
    int64_t tokens, all_tokens; /* in this chunk, and in the whole call */
    const float *x;
    float *y;
    struct mk_activations rows;
    uint8_t *reorder_buffer;
    mk_panel_sums *slice_sums; /* [panels, slices, tokens] */
};

/* A matrix with scales or a column order is not sliced, because those run through a whole panel. */
static int64_t slices_of(const struct mk_packed *w) {
    if (w->layout.scaling != MK_SCALE_NONE || w->reordered) return 1;
    return mk_min(w->kblocks, mk_ceil_div(SLICED_UNITS, w->panels));
}

static void carve(void *object, struct mk_arena *arena) {
    struct matmul *p = object;
    p->rows = mk_activations_take(arena, p->needs, p->tokens, p->w->columns);
    p->reorder_buffer =
        mk_arena_take(arena, p->threads * mk_reorder_bytes(p->needs, MK_MAX_TOKENS));
    p->slice_sums = MK_TAKE(arena, mk_panel_sums,
                            p->slices > 1 ? p->w->panels * p->slices * MK_SMALL_BATCH : 0);
}

static void write_tokens(const void *context, struct mk_range range) {
    const struct matmul *p = context;
    for (int64_t t = range.begin; t < range.end; t++)
        mk_activations_set(p->settings, &p->rows, t, p->x + t * p->w->columns);
}

/* Treats a slice of a panel as a matrix of its own. Only the first slice adds the bias. */
static void multiply_slice(const struct matmul *p, const struct mk_operand *whole, int64_t panel,
                           int64_t slice, mk_panel_sums *sums) {
    const struct mk_packed *w = p->w;
    int64_t first = w->kblocks * slice / p->slices;
    struct mk_packed part = *w;
    part.codes += mk_kblock_codes(w, panel, first) - w->codes;
    part.kblocks = w->kblocks * (slice + 1) / p->slices - first;
    part.bias = w->bias && slice == 0 ? w->bias + panel * MK_PANEL : NULL;
    struct mk_operand operand = *whole;
    operand.w = &part;
    for (int64_t t = 0; t < operand.tokens; t++)
        operand.x[t] = (const uint8_t *)whole->x[t] + mk_form_bytes(whole->kernel->form, first);
    mk_multiply_panel(&operand, 0, sums);
}

static void add_sums(mk_panel_sums *totals, mk_panel_sums *sums, int64_t tokens) {
    mk_add_scaled((float *)totals, 1, (float *)sums, tokens * MK_PANEL);
}

static void multiply_panel(const struct matmul *p, const struct mk_operand *operand, int64_t panel,
                           mk_panel_sums *totals) {
    if (p->slices == 1) mk_multiply_panel(operand, panel, totals);
    else multiply_slice(p, operand, panel, 0, totals);
    for (int64_t slice = 1; slice < p->slices; slice++) {
        _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
        multiply_slice(p, operand, panel, slice, sums);
        add_sums(totals, sums, operand->tokens);
    }
}

static void write_panel(const struct matmul *p, int64_t panel, int64_t first, int64_t count,
                        mk_panel_sums *sums) {
    int64_t rows = mk_min(MK_PANEL, p->w->rows - panel * MK_PANEL);
    for (int64_t t = 0; t < count; t++)
        memcpy(p->y + (first + t) * p->w->rows + panel * MK_PANEL, sums[t], rows * sizeof(float));
}

/* A unit of work is one panel for one batch of tokens. */
static void multiply_units(const void *context, struct mk_range range) {
    const struct matmul *p = context;
    const struct mk_packed *w = p->w;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    struct mk_operand operand;
    int tile = mk_kernel_for(p->settings, w)->tile;
    for (int64_t unit = range.begin; unit < range.end; unit++) {
        struct mk_token_range batch = mk_tiled_batch_at(tile, p->tokens, unit / w->panels);
        int64_t panel = unit % w->panels;

        if (unit == range.begin || panel == 0)
            mk_operand_bind(&operand, p->settings, w, &p->rows, NULL, batch.first, batch.count,
                            p->reorder_buffer +
                                range.thread * mk_reorder_bytes(p->needs, MK_MAX_TOKENS));
        multiply_panel(p, &operand, panel, sums);
        write_panel(p, panel, batch.first, batch.count, sums);
    }
}

/* A unit of work is one slice of a panel, for at most MK_SMALL_BATCH tokens. */
static void slice_units(const void *context, struct mk_range range) {
    const struct matmul *p = context;
    struct mk_operand operand;
    mk_operand_bind(&operand, p->settings, p->w, &p->rows, NULL, 0, p->tokens, NULL);
    for (int64_t unit = range.begin; unit < range.end; unit++)
        multiply_slice(p, &operand, unit / p->slices, unit % p->slices,
                       p->slice_sums + unit * p->tokens);
}

static void multiply_by_slices(const struct matmul *p) {
    mk_parallel(p->threads, p->w->panels * p->slices, slice_units, p);
    for (int64_t panel = 0; panel < p->w->panels; panel++) {
        mk_panel_sums *sums = p->slice_sums + panel * p->slices * p->tokens;
        for (int64_t slice = 1; slice < p->slices; slice++)
            add_sums(sums, sums + slice * p->tokens, p->tokens);
        write_panel(p, panel, 0, p->tokens, sums);
    }
}

static moekit_status multiply_chunks(void *context, moekit_error *error) {
    struct matmul *p = context;
    for (int64_t done = 0; done < p->all_tokens; done += p->tokens) {
        MK_TRY(mk_check_interrupt(error));
        p->tokens = mk_min(p->tokens, p->all_tokens - done);
        mk_parallel(mk_threads_for_tokens(p->threads, p->tokens), p->tokens, write_tokens, p);
        if (p->slices > 1 && p->tokens <= MK_SMALL_BATCH) multiply_by_slices(p);
        else mk_parallel(p->threads, mk_batch_count(p->tokens) * p->w->panels, multiply_units, p);
        p->x += p->tokens * p->w->columns;
        p->y += p->tokens * p->w->rows;
    }
    return MOEKIT_OK;
}

struct mk_gemm mk_gemm_in_place(const struct mk_weights *weights, const float *x, int64_t tokens,
                                float *y) {
    const moekit_matrix *matrix = &weights->source.matrix;
    moekit_strided_view w = matrix->weights;
    struct mk_linear_shape shape = {tokens, matrix->rows, matrix->columns};
    struct mk_gemm gemm = mk_gemm_forward(shape, x, NULL, NULL, y);
    gemm.b = (moekit_strided_view){w.data, w.format, w.column_stride, w.row_stride};
    gemm.bias = matrix->bias;
    return gemm;
}

static moekit_status multiply(const struct mk_settings *settings, moekit_workspace *workspace,
                              struct mk_weights *weights, bool sliced, const float *x,
                              int64_t tokens, float *y, moekit_error *error) {
    if (tokens == 0) return MOEKIT_OK;
    int threads = mk_workspace_threads(workspace, settings->threads);
    if (settings->precision == MOEKIT_PRECISION_REFERENCE)
        return mk_matmul_reference(weights, threads, x, tokens, y, error);
    if (weights->in_place) {
        struct mk_gemm gemm = mk_gemm_in_place(weights, x, tokens, y);
        return mk_gemms(settings, workspace, &gemm, 1, error);
    }
    MK_TRY(mk_weights_load(weights, error));
    const struct mk_packed *w = &weights->packed;
    struct matmul p = {settings, threads, w, sliced ? slices_of(w) : 1, .all_tokens = tokens,
                       .x = x,   .y = y};
    mk_input_needs_add(&p.needs, w, settings);
    p.tokens = mk_chunk_tokens(tokens, mk_activation_bytes(p.needs, w->columns));
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_MATMUL], carve, &p, error));
    return mk_parallel_region(threads, multiply_chunks, &p, error);
}

moekit_status mk_matmul(const struct mk_settings *settings, moekit_workspace *workspace,
                        struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                        moekit_error *error) {
    return multiply(settings, workspace, weights, false, x, tokens, y, error);
}

moekit_status mk_matmul_router(const struct mk_settings *settings, moekit_workspace *workspace,
                               struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                               moekit_error *error) {
    struct mk_settings exact = mk_unquantized_settings(settings);
    return multiply(&exact, workspace, weights, true, x, tokens, y, error);
}

moekit_status mk_pack_all(const struct mk_settings *settings, struct mk_store *store,
                          moekit_error *error) {
    if (settings->precision == MOEKIT_PRECISION_REFERENCE) return MOEKIT_OK;
    MK_TRY(mk_store_reserve(store, 0, error));
    if (store->count == 1) store->weights->threads = settings->threads;
    return mk_store_load(store, NULL, store->count, settings->threads, error);
}
