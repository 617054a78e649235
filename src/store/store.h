/* A store is a list of matrices that are read and packed on first use. Any number of threads may
 * share one. */
#ifndef MK_STORE_STORE_H
#define MK_STORE_STORE_H

#include "os/file_window.h"
#include "os/pages.h"
#include "store/prepacked.h"
#include <pthread.h>
#include <stdatomic.h>

struct mk_weights {
    struct mk_source source; /* checked by mk_matrix_complete(), or absent */
    moekit_quantize quantize;
    bool in_place;           /* never packed: it counts as loaded, and each call reads its source */
    struct mk_packed packed; /* valid once loaded */
    uint8_t *buffer;
    bool mapped; /* the buffer is a read-only part of a packed file */
    int threads; /* that may pack it together; 0 where each thread has a matrix of its own */
    atomic_bool loaded;
    pthread_mutex_t loading;
    /* Without a cache, which keeps its own counts. An expert's uses are in its first matrix. */
    _Atomic int64_t hits, misses, bytes_read;
};

struct mk_store {
    struct mk_weights *weights;
    int64_t count;
    struct mk_pages pages;
};

/* Makes `count` absent matrices. Fill in their sources, then call mk_store_reserve(). */
moekit_status mk_store_create(struct mk_store *store, int64_t count, moekit_error *error);

/* Gives buffers to the matrices from `first` on. A cache provides the buffers of those before
 * it. */
moekit_status mk_store_reserve(struct mk_store *store, int64_t first, moekit_error *error);

/* Makes a packed file's own bytes the buffers of the first `count` matrices, which it holds. */
moekit_status mk_store_map(struct mk_store *store, int64_t count, struct mk_packed_layer *layer,
                           moekit_error *error);

/* Lays matrices out one after another from `memory`, and returns the bytes that they take. With
 * NULL it only counts. */
int64_t mk_weights_place(struct mk_weights *weights, int64_t count, uint8_t *memory);

/* Fills the buffer of one matrix, or of two that are interleaved: by packing the source, by reading
 * a packed file, or by checking the mapped bytes of one. No other thread may use them meanwhile. */
moekit_status mk_weights_pack(struct mk_weights *weights, int count, struct mk_file_window *window,
                              moekit_error *error);

static inline bool mk_weights_ready(const struct mk_weights *weights) {
    return !mk_source_exists(&weights->source) ||
           atomic_load_explicit(&weights->loaded, memory_order_acquire);
}

/* Packs the weights, unless they are loaded already. After a failure it can be tried again. */
moekit_status mk_weights_load(struct mk_weights *weights, moekit_error *error);

/* Makes `raw` stand for the same weights without their factor, divisor and bias. It borrows their
 * packed form, so that must be loaded already unless only the source is read. */
void mk_weights_borrow_raw(struct mk_weights *raw, const struct mk_weights *weights);

/* Releases the memory of a matrix whose buffer belongs to the store. No other thread may use it
 * meanwhile. */
void mk_weights_unload(struct mk_weights *weights);

/* Loads the matrices at `indices`, or all of the first `count` if that is NULL. */
moekit_status mk_store_load(const struct mk_store *store, const int32_t *indices, int64_t count,
                            int threads, moekit_error *error);

void mk_store_free(struct mk_store *store);

#endif
