#include "matmul/reference.h"

#include "store/reader.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"
#include <stdlib.h>

struct matmul {
    const struct mk_weights *weights;
    const float *x;
    int64_t tokens;
    float *y;
};

static moekit_status multiply_rows(const struct matmul *p, struct mk_range rows,
                                   struct mk_reader *reader, float *decoded, moekit_error *error) {
    const moekit_matrix *matrix = &p->weights->source.matrix;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        MK_TRY(mk_reader_decode(reader, row, decoded, error));
        for (int64_t t = 0; t < p->tokens; t++) {
            const float *x = p->x + t * matrix->columns;
            double sum = reader->bias ? reader->bias[row] : 0;
            for (int64_t i = 0; i < matrix->columns; i++) sum += (double)decoded[i] * x[i];
            p->y[t * matrix->rows + row] = (float)sum;
        }
    }
    return MOEKIT_OK;
}

static moekit_status multiply_range(const void *context, struct mk_range rows,
                                    moekit_error *error) {
    const struct matmul *p = context;
    float *decoded = malloc(p->weights->source.matrix.columns * sizeof *decoded);
    if (!decoded) return mk_fail_memory(error, "a decoded row");
    struct mk_reader reader;
    moekit_status status =
        mk_reader_open(&reader, &p->weights->source, p->weights->quantize, error);
    if (status == MOEKIT_OK) status = multiply_rows(p, rows, &reader, decoded, error);
    mk_reader_close(&reader);
    free(decoded);
    return status;
}

moekit_status mk_matmul_reference(const struct mk_weights *weights, int threads, const float *x,
                                  int64_t tokens, float *y, moekit_error *error) {
    MK_TRY(mk_check_interrupt(error));
    return mk_parallel_try(threads, weights->source.matrix.rows, multiply_range,
                           &(struct matmul){weights, x, tokens, y}, error);
}
