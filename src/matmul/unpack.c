#include "matmul/unpack.h"

#include "matmul/codebooks.h"
#include "store/reader.h"

/* Unpacks one super-block of one panel, from K-block `kblock` on. */
static void unpack_superblock(const struct mk_settings *settings, const struct mk_packed *w,
                              int64_t panel, int64_t kblock, float *values) {
    _Alignas(MK_CACHE_LINE) float widened[MK_SUPERBLOCK][MK_PANEL];
    mk_widen(&settings->kernels, w, panel, kblock, (float *)widened);
    int64_t first = kblock * MK_KBLOCK;
    int64_t rows = mk_min(MK_PANEL, w->rows - panel * MK_PANEL);
    for (int64_t i = 0; i < mk_min(MK_SUPERBLOCK, w->kblocks * MK_KBLOCK - first); i++) {
        int64_t column = w->reordered ? w->column_order[first + i] : first + i;
        if (column < 0 || column >= w->columns) continue; /* padding */
        for (int64_t row = 0; row < rows; row++)
            values[(panel * MK_PANEL + row) * w->columns + column] = widened[i][row] * w->factor;
    }
}

moekit_status mk_unpack_weights(const struct mk_settings *settings,
                                const struct mk_weights *weights, float *values,
                                moekit_error *error) {
    if (weights->in_place || settings->precision == MOEKIT_PRECISION_REFERENCE)
        return mk_read_floats(&weights->source, values, error);
    const struct mk_packed *w = &weights->packed;
    for (int64_t panel = 0; panel < w->panels; panel++)
        for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS)
            unpack_superblock(settings, w, panel, kblock, values);
    return MOEKIT_OK;
}

moekit_status mk_unpack_bias(const struct mk_settings *settings, const struct mk_weights *weights,
                             float *bias, moekit_error *error) {
    const moekit_matrix *matrix = &weights->source.matrix;
    if (!mk_has_bias(weights)) {
        memset(bias, 0, matrix->rows * sizeof *bias);
        return MOEKIT_OK;
    }
    if (weights->in_place) {
        for (int64_t i = 0; i < matrix->rows; i++)
            bias[i] = mk_load_number(matrix->bias.format, mk_view_at(&matrix->bias, 0, i));
        return MOEKIT_OK;
    }
    if (settings->precision != MOEKIT_PRECISION_REFERENCE) {
        memcpy(bias, weights->packed.bias, matrix->rows * sizeof *bias);
        return MOEKIT_OK;
    }
    struct mk_reader reader;
    moekit_status status = mk_reader_open(&reader, &weights->source, weights->quantize, error);
    if (status == MOEKIT_OK) memcpy(bias, reader.bias, matrix->rows * sizeof *bias);
    mk_reader_close(&reader);
    return status;
}
