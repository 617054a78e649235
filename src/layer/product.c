#include "layer/product.h"

#include "base/threads.h"
#include "layer/reference.h"
#include "layer/rows.h"

struct product {
    const struct mk_engine *engine;
    int threads;
    const struct mk_packed *w;
    struct mk_needs needs;
    int64_t tokens;
    const float *x;
    float *y;
    struct mk_rows rows;
    uint8_t *reorder_room;
};

static void carve(void *object, struct mk_arena *arena) {
    struct product *p = object;
    p->rows = mk_rows_take(arena, p->needs, p->tokens, p->w->columns);
    p->reorder_room = mk_arena_take(arena, p->threads * mk_reorder_bytes(p->needs, MK_MAX_TOKENS));
}

static void write_tokens(const void *context, struct mk_range range) {
    const struct product *p = context;
    for (int64_t t = range.begin; t < range.end; t++)
        mk_rows_set(p->engine, &p->rows, t, p->x + t * p->w->columns);
}

/* A unit is one panel for one batch of tokens. */
static void multiply_units(const void *context, struct mk_range range) {
    const struct product *p = context;
    const struct mk_packed *w = p->w;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    struct mk_operand operand;
    for (int64_t unit = range.begin; unit < range.end; unit++) {
        int64_t batch = unit / w->panels;
        int64_t panel = unit % w->panels;
        int64_t first = mk_batch_start(p->tokens, batch);
        int64_t count = mk_batch_start(p->tokens, batch + 1) - first;
        if (unit == range.begin || panel == 0)
            mk_bind(&operand, p->engine, w, &p->rows, NULL, first, count,
                    p->reorder_room + range.thread * mk_reorder_bytes(p->needs, MK_MAX_TOKENS));
        mk_multiply_panel(&operand, panel, sums);
        int64_t rows = mk_min(MK_PANEL, w->rows - panel * MK_PANEL);
        for (int64_t t = 0; t < count; t++)
            memcpy(p->y + (first + t) * w->rows + panel * MK_PANEL, sums[t], rows * sizeof(float));
    }
}

moekit_status mk_multiply(const struct mk_engine *engine, moekit_workspace *workspace,
                          struct mk_weights *weights, const float *x, int64_t tokens, float *y,
                          moekit_error *error) {
    if (tokens == 0) return MOEKIT_OK;
    int threads = mk_workspace_threads(workspace, engine->threads);
    if (engine->precision == MOEKIT_PRECISION_REFERENCE)
        return mk_multiply_reference(weights, threads, x, tokens, y, error);
    MK_TRY(mk_weights_load(weights, error));
    const struct mk_packed *w = &weights->packed;
    struct product p = {.engine = engine, .threads = threads, .w = w};
    mk_needs_add(&p.needs, w, engine->precision);
    p.tokens = mk_chunk_tokens(tokens, mk_row_bytes(p.needs, w->columns));
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_PRODUCT], carve, &p, error));
    for (int64_t done = 0; done < tokens; done += p.tokens) {
        p.tokens = mk_min(p.tokens, tokens - done);
        p.x = x + done * w->columns;
        p.y = y + done * w->rows;
        mk_parallel(threads, p.tokens, write_tokens, &p);
        mk_parallel(threads, mk_batch_count(p.tokens) * w->panels, multiply_units, &p);
    }
    return MOEKIT_OK;
}

moekit_status mk_pack_all(const struct mk_engine *engine, struct mk_store *store,
                          moekit_error *error) {
    if (engine->precision == MOEKIT_PRECISION_REFERENCE) return MOEKIT_OK;
    MK_TRY(mk_store_reserve(store, 0, error));
    return mk_store_load(store, NULL, store->count, engine->threads, error);
}
