#include "store/store.h"

#include "format/format.h"
#include "format/panels/panels.h"
#include "os/system.h"
#include "store/reader.h"
#include "threads/fork.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"
#include <stdlib.h>

moekit_status mk_store_create(struct mk_store *store, int64_t count, moekit_error *error) {
    *store = (struct mk_store){.weights = calloc(count, sizeof *store->weights)};
    if (!store->weights) return mk_fail_memory(error, "the list of matrices");
    for (; store->count < count; store->count++)
        if (pthread_mutex_init(&store->weights[store->count].loading, NULL) != 0)
            return mk_fail_memory(error, "a lock");
    return MOEKIT_OK;
}

int64_t mk_weights_place(struct mk_weights *weights, int64_t count, uint8_t *memory) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        if (memory) weights[i].buffer = memory + bytes;
        if (!weights[i].in_place)
            bytes += mk_source_plan(&weights[i].source, weights[i].quantize, NULL);
    }
    return bytes;
}

moekit_status mk_store_reserve(struct mk_store *store, int64_t first, moekit_error *error) {
    struct mk_weights *weights = store->weights + first;
    int64_t bytes = mk_weights_place(weights, store->count - first, NULL);
    MK_TRY(mk_pages_create(&store->pages, bytes, "a layer's weights", error));
    mk_pages_spread(store->pages);
    mk_weights_place(weights, store->count - first, store->pages.data);
    return MOEKIT_OK;
}

moekit_status mk_store_map(struct mk_store *store, int64_t count, struct mk_packed_layer *layer,
                           moekit_error *error) {
    MK_TRY(mk_file_map(&layer->file, layer->start, layer->bytes, &layer->mapping, error));
    for (struct mk_weights *weights = store->weights; weights < store->weights + count; weights++) {
        const struct mk_prepacked *prepacked = weights->source.prepacked;
        weights->mapped = prepacked != NULL;
        if (prepacked) weights->buffer = (uint8_t *)layer->mapping.data + prepacked->record.offset;
    }
    return MOEKIT_OK;
}

struct packer {
    struct mk_reader reader;
    uint8_t *spare;
};

static moekit_status open_packer(struct packer *packer, struct mk_weights *weights,
                                 struct mk_file_window *window, moekit_error *error) {
    struct mk_reader *reader = &packer->reader;
    struct mk_packed *packed = &weights->packed;
    MK_TRY(mk_reader_open_through(reader, &weights->source, weights->quantize, window, error));
    struct mk_pack_request request = mk_source_request(&weights->source, weights->quantize);
    request.scattered = reader->groups != NULL;
    mk_packed_place(packed, &request, &(struct mk_arena){.data = weights->buffer});
    MK_TRY(mk_packed_check(packed, error));
    mk_pack_padding(packed);
    packed->factor *= reader->factor;
    if (packed->column_order)
        mk_pack_column_order(packed, reader->groups, reader->places, reader->layout.group);
    if (packed->bias) memcpy(packed->bias, reader->bias, packed->rows * sizeof(float));
    packer->spare = mk_pool_allocate(window->pool, packed->kblocks * MK_KBLOCK);
    return packer->spare ? MOEKIT_OK : mk_fail_memory(error, "packing a row");
}

static moekit_status pack_row(struct packer *packer, const struct mk_packed *packed, int64_t row,
                              moekit_error *error) {
    struct mk_reader *reader = &packer->reader;
    if (packed->indexed) {
        const uint8_t *blocks = NULL;
        MK_TRY(mk_reader_find_row(reader, row, &blocks, error));
        mk_pack_indexed_row(packed, row, mk_format(reader->matrix.weights.format), blocks);
    } else {
        MK_TRY(mk_reader_split(reader, row, error));
        mk_pack_row(packed, row, &reader->row, packer->spare);
    }
    return MOEKIT_OK;
}

/* A panel packer reads 16 short rows side by side, which the CPU does not prefetch well. Bytes that
 * have just come from a disk arrive sooner if they are first read in their order. Prefetch
 * instructions gained only half as much as these loads. */
static void touch_panel(const moekit_matrix *matrix, const volatile uint8_t *stored) {
    int64_t row_bytes = moekit_row_bytes(matrix->weights.format, matrix->columns);
    for (int row = 0; row < MK_PANEL; row++)
        for (int64_t at = 0; at < row_bytes; at += MK_LINE)
            (void)stored[row * matrix->weights.row_stride + at];
}

struct panel_loop {
    struct mk_reader *reader;
    const struct mk_packed *packed;
    mk_panel_packer *pack;
};

static moekit_status pack_panel_range(const void *context, struct mk_range range,
                                      moekit_error *error) {
    const struct panel_loop *loop = context;
    const moekit_matrix *matrix = &loop->reader->matrix;
    for (int64_t panel = range.begin; panel < range.end; panel++) {
        const uint8_t *stored = NULL;
        MK_TRY(mk_reader_find_rows(loop->reader, panel * MK_PANEL, MK_PANEL, &stored, error));
        touch_panel(matrix, stored);
        loop->pack(loop->packed, panel, stored, matrix->weights.row_stride);
    }
    return MOEKIT_OK;
}

/* Packs the whole panels of a format that has a packer for them, and counts their rows. Threads can
 * share the reader only if the source is in memory, since it then needs no window. */
static moekit_status pack_panels(struct mk_reader *reader, const struct mk_weights *weights,
                                 int64_t *rows, moekit_error *error) {
    const struct mk_packed *packed = &weights->packed;
    struct panel_loop loop = {reader, packed, mk_panel_packer_for(&reader->matrix, packed)};
    if (!loop.pack || reader->quantizing) return MOEKIT_OK;
    int64_t panels = packed->rows / MK_PANEL;
    *rows = panels * MK_PANEL;
    if (weights->threads < 2 || weights->source.places[MK_WEIGHTS].file)
        return pack_panel_range(&loop, (struct mk_range){0, panels, 0}, error);
    return mk_parallel_try(weights->threads, panels, pack_panel_range, &loop, error);
}

/* Two interleaved matrices are packed row by row through one window, so their bytes are read
 * once. */
static moekit_status pack_rows(struct packer *packers, struct mk_weights *weights, int count,
                               struct mk_file_window *window, moekit_error *error) {
    for (int i = 0; i < count; i++) MK_TRY(open_packer(&packers[i], &weights[i], window, error));
    packers[0].reader.end = packers[count - 1].reader.end;
    packers[count - 1].reader.begin = packers[0].reader.begin;
    int64_t row = 0;
    if (count == 1) MK_TRY(pack_panels(&packers->reader, weights, &row, error));
    for (; row < weights->packed.rows; row++)
        for (int i = 0; i < count; i++)
            MK_TRY(pack_row(&packers[i], &weights[i].packed, row, error));
    return MOEKIT_OK;
}

moekit_status mk_weights_pack(struct mk_weights *weights, int count, struct mk_file_window *window,
                              moekit_error *error) {
    if (!mk_source_exists(&weights->source)) return MOEKIT_OK;
    window->file = NULL;
    if (weights->source.prepacked) {
        MK_TRY(mk_prepacked_load(&weights->source, weights->buffer, weights->mapped, window,
                                 &weights->packed, error));
        atomic_store_explicit(&weights->loaded, true, memory_order_release);
        return MOEKIT_OK;
    }
    struct packer packers[2] = {0};
    moekit_status status = pack_rows(packers, weights, count, window, error);
    for (int i = 0; i < count; i++) {
        mk_reader_close(&packers[i].reader);
        mk_pool_release(window->pool, packers[i].spare);
        atomic_store_explicit(&weights[i].loaded, status == MOEKIT_OK, memory_order_release);
    }
    return status;
}

moekit_status mk_weights_load(struct mk_weights *weights, moekit_error *error) {
    if (mk_weights_ready(weights)) return MOEKIT_OK;
    struct mk_file_window window = {0};
    mk_lock_against_fork(&weights->loading);
    moekit_status status =
        mk_weights_ready(weights) ? MOEKIT_OK : mk_weights_pack(weights, 1, &window, error);
    mk_unlock_against_fork(&weights->loading);
    weights->bytes_read += window.bytes_read;
    mk_file_window_free(&window);
    return status;
}

void mk_weights_borrow_raw(struct mk_weights *raw, const struct mk_weights *weights) {
    static const enum mk_part left_out[] = {MK_FACTOR, MK_DIVISOR, MK_BIAS};
    *raw = (struct mk_weights){weights->source, weights->quantize, weights->in_place,
                               weights->packed, .loaded = true};
    for (int i = 0; i < MK_COUNT(left_out); i++) {
        mk_matrix_part(&raw->source.matrix, left_out[i])->data = NULL;
        raw->source.places[left_out[i]].file = NULL;
    }
    raw->source.rescaled = false;
    raw->packed.factor = raw->packed.layout.unit;
    raw->packed.bias = NULL;
}

void mk_weights_unload(struct mk_weights *weights) {
    if (atomic_exchange(&weights->loaded, false) && !weights->mapped)
        mk_pages_discard(weights->buffer, mk_weights_place(weights, 1, NULL));
}

struct load {
    const struct mk_store *store;
    const int32_t *indices;
    atomic_bool *interrupted; /* tells the workers, since only the calling thread can check */
};

static moekit_status load_range(const void *context, struct mk_range range, moekit_error *error) {
    const struct load *load = context;
    for (int64_t i = range.begin; i < range.end && !*load->interrupted; i++) {
        if (range.thread == 0 && mk_check_interrupt(error) != MOEKIT_OK) {
            *load->interrupted = true;
            return MOEKIT_ERR_INTERRUPTED;
        }
        MK_TRY(mk_weights_load(&load->store->weights[load->indices ? load->indices[i] : i], error));
    }
    return MOEKIT_OK;
}

moekit_status mk_store_load(const struct mk_store *store, const int32_t *indices, int64_t count,
                            int threads, moekit_error *error) {
    atomic_bool interrupted = false;
    struct load load = {store, indices, &interrupted};
    return mk_parallel_try(threads, count, load_range, &load, error);
}

void mk_store_free(struct mk_store *store) {
    for (int64_t i = 0; i < store->count; i++) pthread_mutex_destroy(&store->weights[i].loading);
    free(store->weights);
    mk_pages_free(&store->pages);
    *store = (struct mk_store){0};
}
