#include "train/reference.h"

#include "store/reader.h"
#include "threads/parallel.h"
#include <stdlib.h>

enum { BATCH_TOKENS = 64 }; /* this many tokens share one decoding of the weights */

struct matmul {
    const struct mk_weights *weights;
    const struct mk_gemm *gemm;
};

static moekit_status multiply_batch(const struct mk_gemm *g, int64_t first,
                                    struct mk_reader *reader, double *sums, float *decoded,
                                    moekit_error *error) {
    int64_t tokens = mk_min(BATCH_TOKENS, g->rows - first);
    float *dx = g->c + first * g->columns;
    for (int64_t i = 0; i < tokens * g->columns; i++) sums[i] = g->add ? dx[i] : 0;
    for (int64_t row = 0; row < g->depth; row++) {
        MK_TRY(mk_reader_decode(reader, row, decoded, error));
        for (int64_t t = 0; t < tokens; t++) {
            double dy = g->a[(first + t) * g->depth + row];
            for (int64_t i = 0; i < g->columns; i++) sums[t * g->columns + i] += dy * decoded[i];
        }
    }
    for (int64_t i = 0; i < tokens * g->columns; i++) dx[i] = (float)sums[i];
    return MOEKIT_OK;
}

static moekit_status multiply_batches(const void *context, struct mk_range range,
                                      moekit_error *error) {
    const struct matmul *p = context;
    int64_t columns = p->gemm->columns;
    double *room = malloc((BATCH_TOKENS + 1) * columns * sizeof *room);
    if (!room) return mk_fail_memory(error, "the reference's sums");
    struct mk_reader reader;
    moekit_status status =
        mk_reader_open(&reader, &p->weights->source, p->weights->quantize, error);
    for (int64_t i = range.begin; status == MOEKIT_OK && i < range.end; i++)
        status = multiply_batch(p->gemm, i * BATCH_TOKENS, &reader, room + columns, (float *)room,
                                error);
    mk_reader_close(&reader);
    free(room);
    return status;
}

moekit_status mk_input_gradient_reference(const struct mk_weights *weights, int threads,
                                          const struct mk_gemm *gemm, moekit_error *error) {
    return mk_parallel_try(threads, mk_ceil_div(gemm->rows, BATCH_TOKENS), multiply_batches,
                           &(struct matmul){weights, gemm}, error);
}
