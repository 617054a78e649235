#include "store/reader.h"

#include "format/format.h"
#include "format/quantize.h"
#include "format/split.h"
#include "store/prepacked.h"

/* Checks each part's extent before anything is allocated, so that a false shape cannot ask for more
 * memory than the file has bytes. */
static moekit_status check_extents(struct mk_reader *reader, moekit_error *error) {
    for (int part = 0; part < MK_PART_COUNT; part++) {
        const struct mk_place *place = &reader->source->places[part];
        if (!place->file) continue;
        int64_t span = mk_view_extent(mk_matrix_part(&reader->matrix, part),
                                      mk_part_shape(&reader->matrix, part));
        if (place->offset < 0 || span > place->file->bytes - place->offset)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: %" PRId64 " bytes at offset %" PRId64 " lie past the file's end",
                           place->file->path, span, place->offset);
    }
    return MOEKIT_OK;
}

static void carve(struct mk_reader *reader, struct mk_arena *arena) {
    moekit_matrix *matrix = &reader->matrix;
    mk_parts parts = mk_source_parts(reader->source);
    for (int part = MK_WEIGHTS + 1; part < MK_PART_COUNT; part++) {
        moekit_strided_view *view = mk_matrix_part(matrix, part);
        if (reader->source->places[part].file)
            view->data = mk_arena_take(arena, mk_view_extent(view, mk_part_shape(matrix, part)));
    }
    if (reader->source->flat_scales.group)
        matrix->scales.data = mk_arena_take(arena, mk_part_bytes(matrix, MK_SCALES));
    reader->row = reader->stored_row = mk_row_take(arena, &reader->stored_layout, matrix->columns);
    if (reader->quantizing) {
        reader->row = mk_row_take(arena, &reader->layout, matrix->columns);
        reader->decoded = MK_TAKE(arena, float, mk_round_up(matrix->columns, MK_SUPERBLOCK));
        const struct mk_prepacked *prepacked = reader->source->prepacked;
        if (prepacked && prepacked->layer->header.calibrated)
            reader->calibrated_run = mk_arena_take(arena, prepacked->record.bytes);
    }
    if (mk_has_part(parts, MK_COLUMN_GROUPS)) {
        reader->stored_groups = MK_TAKE(arena, int32_t, matrix->columns);
        reader->places = MK_TAKE(arena, int32_t, matrix->columns);
        reader->group_sizes =
            MK_TAKE(arena, int32_t, mk_ceil_div(matrix->columns, matrix->group_columns));
    }
    if (mk_has_part(parts, MK_BIAS)) reader->bias = MK_TAKE(arena, float, matrix->rows);
}

static float float_at(const moekit_strided_view *view, int64_t column) {
    return mk_load_scale(mk_scaling_of(view->format), mk_view_at(view, 0, column));
}

static moekit_status read_groups(struct mk_reader *reader, moekit_error *error) {
    const moekit_matrix *matrix = &reader->matrix;
    int64_t count = mk_ceil_div(matrix->columns, matrix->group_columns);
    bool runs = true;
    for (int64_t i = 0; i < matrix->columns; i++) {
        int32_t group = (int32_t)mk_load_u32(mk_view_at(&matrix->column_groups, 0, i));
        if (group < 0 || group >= count)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "column %" PRId64 " is in group %d, but there are %" PRId64 " groups", i,
                           group, count);
        reader->stored_groups[i] = group;
        reader->places[i] = reader->group_sizes[group]++;
        if (reader->places[i] == matrix->group_columns)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "group %d has more than the group size of %" PRId64 " columns", group,
                           matrix->group_columns);
        runs &= group == i / matrix->group_columns;
    }
    if (runs) reader->stored_groups = NULL;
    if (!reader->quantizing) reader->groups = reader->stored_groups;
    return MOEKIT_OK;
}

static moekit_status read_small_parts(struct mk_reader *reader, moekit_error *error) {
    moekit_matrix *matrix = &reader->matrix;
    for (int part = MK_WEIGHTS + 1; part < MK_PART_COUNT; part++) {
        const struct mk_place *place = &reader->source->places[part];
        const moekit_strided_view *view = mk_matrix_part(matrix, part);
        if (place->file)
            MK_TRY(mk_file_window_copy(reader->window, place->file, place->offset,
                                       mk_view_extent(view, mk_part_shape(matrix, part)),
                                       (void *)view->data, error));
    }
    if (reader->source->flat_scales.group)
        MK_TRY(mk_read_flat_scales(&reader->source->flat_scales, matrix, reader->begin,
                                   (float *)matrix->scales.data, error));
    reader->symmetric =
        mk_is_symmetric(matrix, reader->source->symmetry, reader->stored_row.offsets);
    if (matrix->factor.data) reader->factor *= float_at(&matrix->factor, 0);
    if (matrix->divisor.data) reader->factor /= float_at(&matrix->divisor, 0);
    for (int64_t i = 0; reader->bias && i < matrix->rows; i++)
        reader->bias[i] = float_at(&matrix->bias, i);
    return reader->stored_groups ? read_groups(reader, error) : MOEKIT_OK;
}

moekit_status mk_reader_open(struct mk_reader *reader, const struct mk_source *source,
                             moekit_quantize quantize, moekit_error *error) {
    return mk_reader_open_through(reader, source, quantize, &reader->own_window, error);
}

moekit_status mk_reader_open_through(struct mk_reader *reader, const struct mk_source *source,
                                     moekit_quantize quantize, struct mk_file_window *window,
                                     moekit_error *error) {
    *reader = (struct mk_reader){.source = source,
                                 .matrix = source->matrix,
                                 .factor = source->rescaled ? source->multiplier : 1,
                                 .window = window,
                                 .begin = source->places[MK_WEIGHTS].offset,
                                 .end = mk_source_end(source)};
    reader->shape = mk_part_shape(&source->matrix, MK_WEIGHTS);
    reader->stored_layout = mk_matrix_layout(&source->matrix, mk_source_parts(source));
    const struct mk_layout *quantized = mk_quantized_layout(&reader->stored_layout, quantize);
    reader->quantizing = quantized != NULL;
    reader->layout = quantized ? *quantized : reader->stored_layout;
    MK_TRY(check_extents(reader, error));

    struct mk_arena arena = {0};
    carve(reader, &arena);
    reader->memory = mk_pool_allocate(window->pool, arena.used);
    if (!reader->memory) return mk_fail_memory(error, "reading a matrix");
    memset(reader->memory, 0, arena.used);
    carve(reader, &(struct mk_arena){.data = reader->memory});
    if (reader->calibrated_run)
        MK_TRY(
            mk_prepacked_read_weights(source, reader->calibrated_run, &reader->calibrated, error));
    return read_small_parts(reader, error);
}

moekit_status mk_reader_find_row(struct mk_reader *reader, int64_t row, const uint8_t **stored,
                                 moekit_error *error) {
    return mk_reader_find_rows(reader, row, 1, stored, error);
}

moekit_status mk_reader_find_rows(struct mk_reader *reader, int64_t row, int64_t count,
                                  const uint8_t **stored, moekit_error *error) {
    const moekit_strided_view *view = &reader->matrix.weights;
    const struct mk_place *place = &reader->source->places[MK_WEIGHTS];
    row = mk_stored_row(&reader->matrix, row);
    if (!place->file) {
        *stored = mk_view_at(view, row, 0);
        return MOEKIT_OK;
    }
    int64_t offset = place->offset + row * view->row_stride;
    struct mk_shape shape = {count, reader->shape.columns, reader->shape.element_bytes};
    if (shape.columns == 1 || view->column_stride <= view->row_stride)
        return mk_file_window_view(reader->window, place->file, offset, mk_view_extent(view, shape),
                                   reader->end, stored, error);
    /* A row of a transposed matrix is spread over all of it, so the whole matrix is read. */
    MK_TRY(mk_file_window_view(reader->window, place->file, reader->begin,
                               reader->end - reader->begin, reader->end, stored, error));
    *stored += offset - reader->begin;
    return MOEKIT_OK;
}

moekit_status mk_reader_split(struct mk_reader *reader, int64_t row, moekit_error *error) {
    if (reader->calibrated_run) {
        mk_unpack_int4_row(&reader->calibrated, row, &reader->row);
        return MOEKIT_OK;
    }
    const uint8_t *stored = NULL;
    MK_TRY(mk_reader_find_row(reader, row, &stored, error));
    mk_split_row(&reader->matrix, &reader->stored_layout, row, stored, &reader->stored_row);
    int64_t columns = reader->matrix.columns;
    if (reader->symmetric)
        memset(reader->stored_row.offsets, 1 << (reader->stored_layout.bits - 1),
               mk_ceil_div(columns, reader->matrix.group_columns));
    if (!reader->quantizing) return MOEKIT_OK;
    mk_decode_row(&reader->stored_layout, &reader->stored_row, reader->stored_groups, columns,
                  reader->decoded);
    mk_quantize_row(&reader->layout, reader->decoded, reader->source->importance, columns,
                    &reader->row);
    return MOEKIT_OK;
}

moekit_status mk_reader_decode(struct mk_reader *reader, int64_t row, float *weights,
                               moekit_error *error) {
    MK_TRY(mk_reader_split(reader, row, error));
    mk_decode_row(&reader->layout, &reader->row, reader->groups, reader->matrix.columns, weights);
    for (int64_t i = 0; i < reader->matrix.columns; i++) weights[i] *= reader->factor;
    return MOEKIT_OK;
}

void mk_reader_close(struct mk_reader *reader) {
    if (reader->memory) mk_pool_release(reader->window->pool, reader->memory);
    mk_file_window_free(&reader->own_window);
}

moekit_status mk_read_floats(const struct mk_source *source, float *values, moekit_error *error) {
    struct mk_reader reader;
    moekit_status status = mk_reader_open(&reader, source, MOEKIT_QUANTIZE_NONE, error);
    for (int64_t row = 0; status == MOEKIT_OK && row < source->matrix.rows; row++)
        status = mk_reader_decode(&reader, row, values + row * source->matrix.columns, error);
    mk_reader_close(&reader);
    return status;
}

static moekit_status read_index_row(struct mk_reader *reader, int64_t row, int32_t least,
                                    int32_t most, int32_t *indices, moekit_error *error) {
    const moekit_strided_view *view = &reader->matrix.weights;
    const uint8_t *stored = NULL;
    MK_TRY(mk_reader_find_row(reader, row, &stored, error));
    for (int64_t i = 0; i < reader->matrix.columns; i++, stored += view->column_stride) {
        int64_t index = view->format == MOEKIT_I64 ? (int64_t)mk_load_u64(stored)
                                                   : (int32_t)mk_load_u32(stored);
        if (index < least || index > most)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "row %" PRId64 " holds %" PRId64 ", outside the range %d to %d", row,
                           index, least, most);
        indices[i] = (int32_t)index;
    }
    return MOEKIT_OK;
}

moekit_status mk_read_indices(const struct mk_source *source, int32_t least, int32_t most,
                              int32_t *indices, moekit_error *error) {
    struct mk_reader reader;
    moekit_status status = mk_reader_open(&reader, source, MOEKIT_QUANTIZE_NONE, error);
    for (int64_t row = 0; status == MOEKIT_OK && row < source->matrix.rows; row++)
        status = read_index_row(&reader, row, least, most, indices + row * source->matrix.columns,
                                error);
    mk_reader_close(&reader);
    return status;
}
