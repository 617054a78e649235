#include "store/source.h"

#include "base/sized.h"
#include "format/format.h"
#include "format/quantize.h"
#include "store/prepacked.h"

mk_parts mk_source_parts(const struct mk_source *source) {
    mk_parts parts = source->flat_scales.group ? 1U << MK_SCALES : 0;
    for (int part = 0; part < MK_PART_COUNT; part++)
        if (source->places[part].file ||
            mk_matrix_part((moekit_matrix *)&source->matrix, part)->data)
            parts |= 1U << part;
    return parts;
}

moekit_status mk_source_from_matrix(struct mk_source *source, const moekit_matrix *matrix,
                                    moekit_error *error) {
    *source = (struct mk_source){0};
    MK_TRY(mk_sized_read(&source->matrix, sizeof source->matrix, matrix, "the matrix", error));
    return mk_matrix_complete(&source->matrix, mk_source_parts(source), false, error);
}

moekit_status mk_source_complete(struct mk_source *source, int64_t rows, int64_t columns,
                                 bool indices, moekit_error *error) {
    moekit_matrix *matrix = &source->matrix;
    if (!mk_source_exists(source)) return mk_fail(error, MOEKIT_ERR_ARGUMENT, "it is missing");
    MK_TRY(mk_matrix_complete(matrix, mk_source_parts(source), indices, error));
    if (matrix->rows == rows && matrix->columns == columns) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "its shape is [%" PRId64 ", %" PRId64 "], but the layer needs [%" PRId64
                   ", %" PRId64 "]",
                   matrix->rows, matrix->columns, rows, columns);
}

int64_t mk_source_bytes(const struct mk_source *source) {
    mk_parts parts = mk_source_parts(source);
    int64_t bytes = 0;
    for (int part = 0; part < MK_PART_COUNT; part++)
        if (mk_has_part(parts, part)) bytes += mk_part_bytes(&source->matrix, part);
    const struct mk_flat_scales *flat = &source->flat_scales;
    if (!flat->group) return bytes;
    int64_t scales = mk_ceil_div(source->matrix.rows * source->matrix.columns, flat->group);
    bytes -= mk_part_bytes(&source->matrix, MK_SCALES);
    if (!flat->nested_group) return bytes + 4 * scales;
    return bytes + scales + 4 * mk_ceil_div(scales, flat->nested_group);
}

int64_t mk_source_end(const struct mk_source *source) {
    return source->places[MK_WEIGHTS].offset +
           mk_view_extent(&source->matrix.weights, mk_part_shape(&source->matrix, MK_WEIGHTS));
}

bool mk_sources_interleave(const struct mk_source *a, const struct mk_source *b) {
    const struct mk_place *first = &a->places[MK_WEIGHTS];
    const struct mk_place *second = &b->places[MK_WEIGHTS];
    return !a->prepacked && first->file && first->file == second->file &&
           first->offset <= second->offset && second->offset < mk_source_end(a) &&
           a->matrix.rows == b->matrix.rows && a->matrix.columns == b->matrix.columns &&
           a->matrix.weights.format == b->matrix.weights.format &&
           a->matrix.weights.row_stride == b->matrix.weights.row_stride &&
           a->matrix.weights.column_stride == b->matrix.weights.column_stride;
}

struct mk_pack_request mk_source_request(const struct mk_source *source, moekit_quantize quantize) {
    mk_parts parts = mk_source_parts(source);
    struct mk_layout stored = mk_matrix_layout(&source->matrix, parts);
    const struct mk_layout *quantized = mk_quantized_layout(&stored, quantize);
    enum mk_codebook_id codebook =
        quantized ? MK_NO_CODEBOOK : mk_format(source->matrix.weights.format)->codebook;
    return (struct mk_pack_request){
        .layout = quantized ? *quantized : stored,
        .rows = source->matrix.rows,
        .columns = source->matrix.columns,
        .scattered = !quantized && mk_has_part(parts, MK_COLUMN_GROUPS),
        .has_bias = mk_has_part(parts, MK_BIAS),
        .codebook = codebook,
        .indexed = source->indexed && codebook != MK_NO_CODEBOOK,
    };
}

int64_t mk_source_plan(const struct mk_source *source, moekit_quantize quantize,
                       struct mk_packed *plan) {
    if (!mk_source_exists(source)) return 0;
    struct mk_pack_request request = mk_source_request(source, quantize);
    struct mk_arena arena = {0};
    struct mk_packed unused;
    mk_packed_place(plan ? plan : &unused, &request, &arena);
    return source->prepacked ? source->prepacked->record.bytes : arena.used;
}
