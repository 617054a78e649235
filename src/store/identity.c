#include "store/identity.h"

#include "store/checksum.h"
#include "store/reader.h"

enum { LAST_PART = MK_COLUMN_GROUPS };

#define ADD_NUMBERS(hash, ...)                                                                     \
    mk_checksum((int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}), hash)

static int64_t bits_of(float value) { return mk_load_u32(&value); }

static moekit_strided_view part_of(const moekit_matrix *matrix, enum mk_part part) {
    return *mk_matrix_part((moekit_matrix *)matrix, part);
}

/* Changes nothing for a part that is absent or in a file. */
static uint64_t add_part_in_memory(uint64_t hash, const moekit_matrix *matrix, enum mk_part part) {
    moekit_strided_view view = part_of(matrix, part);
    if (!view.data) return hash;
    return mk_checksum(view.data, mk_view_extent(&view, mk_part_shape(matrix, part)), hash);
}

uint64_t mk_source_form(const struct mk_source *source) {
    const moekit_matrix *matrix = &source->matrix;
    uint64_t hash = ADD_NUMBERS(0, matrix->rows, matrix->columns, matrix->group_rows,
                                matrix->group_columns, source->symmetry);
    for (int part = 0; part <= LAST_PART; part++) {
        moekit_strided_view view = part_of(matrix, part);
        if (mk_has_part(mk_source_parts(source), part))
            hash = ADD_NUMBERS(hash, part, view.format, view.row_stride, view.column_stride);
    }
    return hash;
}

static moekit_status digest_parts(const struct mk_reader *reader, uint64_t *digest,
                                  moekit_error *error) {
    const struct mk_file *file = reader->source->places[MK_WEIGHTS].file;
    *digest = 0;
    for (int part = MK_WEIGHTS + 1; part <= LAST_PART; part++)
        *digest = add_part_in_memory(*digest, &reader->matrix, part);
    int64_t bytes = reader->end - reader->begin;
    if (file) return mk_checksum_range(reader->window, file, reader->begin, bytes, digest, error);
    *digest = mk_checksum_pieces(reader->matrix.weights.data, bytes, *digest);
    return MOEKIT_OK;
}

moekit_status mk_source_digest(const struct mk_source *source, struct mk_file_window *window,
                               uint64_t *digest, moekit_error *error) {
    struct mk_reader reader;
    moekit_status status =
        mk_reader_open_through(&reader, source, MOEKIT_QUANTIZE_NONE, window, error);
    if (status == MOEKIT_OK) status = digest_parts(&reader, digest, error);
    mk_reader_close(&reader);
    return status;
}

/* The device's number is left out, since it can change from one boot to the next. */
static uint64_t add_place(uint64_t hash, struct mk_place place) {
    const struct mk_file *file = place.file;
    if (!file) return hash;
    return ADD_NUMBERS(hash, place.offset, file->bytes, file->modified, file->changed,
                       (int64_t)file->id.number);
}

uint64_t mk_source_stamp(const struct mk_source *source) {
    if (!source->places[MK_WEIGHTS].file) return 0;
    const struct mk_flat_scales *flat = &source->flat_scales;
    uint64_t hash =
        ADD_NUMBERS(0, flat->group, flat->origin, flat->nested_group, bits_of(flat->offset));
    hash = add_place(add_place(add_place(hash, flat->scales), flat->nested_scales), flat->map);
    for (int part = 0; part <= LAST_PART; part++)
        hash = add_part_in_memory(add_place(hash, source->places[part]), &source->matrix, part);
    return hash;
}

uint64_t mk_layout_identity(const struct mk_packed *packed) {
    const struct mk_layout *layout = &packed->layout;
    uint64_t hash = ADD_NUMBERS(0, MK_LAYOUT_VERSION, layout->values, layout->bits, layout->group,
                                layout->scaling, layout->offset, bits_of(layout->zero),
                                bits_of(layout->unit), packed->panels, packed->kblocks,
                                packed->panel_scale_bytes, packed->reordered, packed->indexed);
    return layout->table ? mk_checksum(layout->table, (int64_t)1 << layout->bits, hash) : hash;
}
