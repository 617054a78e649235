#include "store/store.h"

#include "base/threads.h"
#include "store/reader.h"
#include <stdlib.h>

moekit_status mk_store_create(struct mk_store *store, int64_t count, moekit_error *error) {
    *store = (struct mk_store){.weights = calloc(count, sizeof *store->weights)};
    if (!store->weights) return mk_fail_memory(error, "the list of matrices");
    for (; store->count < count; store->count++)
        if (pthread_mutex_init(&store->weights[store->count].loading, NULL) != 0)
            return mk_fail_memory(error, "a lock");
    return MOEKIT_OK;
}

moekit_status mk_store_reserve(struct mk_store *store, moekit_error *error) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < store->count; i++)
        bytes += mk_source_plan(&store->weights[i].source, store->weights[i].quantize, NULL);
    MK_TRY(mk_pages_create(&store->slots, bytes, "a layer's weights", error));
    uint8_t *slot = store->slots.data;
    for (int64_t i = 0; i < store->count; i++) {
        store->weights[i].slot = slot;
        slot += mk_source_plan(&store->weights[i].source, store->weights[i].quantize, NULL);
    }
    return MOEKIT_OK;
}

static moekit_status pack_rows(const struct mk_packed *packed, struct mk_reader *reader,
                               uint8_t *spare, moekit_error *error) {
    if (packed->column_order)
        mk_pack_column_order(packed, reader->groups, reader->places, reader->layout.group);
    if (packed->bias) memcpy(packed->bias, reader->bias, packed->rows * sizeof(float));
    /* The rows that pad the last panel keep the slot's zeros. */
    for (int64_t row = 0; row < packed->rows; row++) {
        MK_TRY(mk_reader_split(reader, row, error));
        mk_pack_row(packed, row, &reader->row, spare);
    }
    return MOEKIT_OK;
}

static moekit_status pack(struct mk_weights *weights, struct mk_reader *reader,
                          moekit_error *error) {
    struct mk_pack_request request = mk_source_request(&weights->source, weights->quantize);
    request.scattered = reader->groups != NULL;
    mk_packed_place(&weights->packed, &request, &(struct mk_arena){.data = weights->slot});
    weights->packed.factor *= reader->factor;
    uint8_t *spare = malloc(weights->packed.steps * MK_STEP);
    if (!spare) return mk_fail_memory(error, "packing a row");
    moekit_status status = pack_rows(&weights->packed, reader, spare, error);
    free(spare);
    return status;
}

moekit_status mk_weights_load(struct mk_weights *weights, moekit_error *error) {
    if (mk_weights_ready(weights)) return MOEKIT_OK;
    moekit_status status = MOEKIT_OK;
    pthread_mutex_lock(&weights->loading);
    if (!mk_weights_ready(weights)) {
        struct mk_reader reader;
        status = mk_reader_open(&reader, &weights->source, weights->quantize, error);
        if (status == MOEKIT_OK) status = pack(weights, &reader, error);
        mk_reader_close(&reader);
        atomic_store_explicit(&weights->loaded, status == MOEKIT_OK, memory_order_release);
    }
    pthread_mutex_unlock(&weights->loading);
    return status;
}

struct load {
    const struct mk_store *store;
    const int32_t *indices;
};

static moekit_status load_range(const void *context, struct mk_range range, moekit_error *error) {
    const struct load *load = context;
    for (int64_t i = range.begin; i < range.end; i++)
        MK_TRY(mk_weights_load(&load->store->weights[load->indices ? load->indices[i] : i], error));
    return MOEKIT_OK;
}

moekit_status mk_store_load(const struct mk_store *store, const int32_t *indices, int64_t count,
                            int threads, moekit_error *error) {
    return mk_parallel_try(threads, count, load_range, &(struct load){store, indices}, error);
}

void mk_store_free(struct mk_store *store) {
    for (int64_t i = 0; i < store->count; i++) pthread_mutex_destroy(&store->weights[i].loading);
    free(store->weights);
    mk_pages_free(&store->slots);
    *store = (struct mk_store){0};
}
