#include "store/prepacked.h"

#include "base/sanitizer.h"
#include "store/checksum.h"
#include "store/identity.h"
#include "store/reader.h"
#include <stdio.h>

static const char STALE[] = "is stale, or of another model";
static const char DAMAGED[] = "is damaged";

static moekit_status refuse(const struct mk_prepacked *matrix, const char *state,
                            const char *finding, moekit_error *error) {
    static const char *const projections[] = {"gate", "up", "down"};
    char expert[32] = "the shared expert";
    if (matrix->expert >= 0) snprintf(expert, sizeof expert, "expert %d", (int)matrix->expert);
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: the packed file %s: the %s matrix of %s in layer %" PRId64
                   " %s; pack the model again, or remove the file",
                   matrix->layer->file.path, state, projections[matrix->projection], expert,
                   matrix->layer->index, finding);
}

static bool has_bias(const struct mk_source *source) {
    return mk_has_part(mk_source_parts(source), MK_BIAS);
}

/* Only packing shows whether groups that may be scattered really are, so the record tells. */
static void plan(const struct mk_source *source, const struct mk_prepacked *matrix,
                 struct mk_packed *packed) {
    struct mk_pack_request request = mk_source_request(source, matrix->layer->header.quantize);
    request.scattered &= matrix->record.offsets.parts[MK_PACKED_ORDER] >= 0;
    mk_packed_place(packed, &request, &(struct mk_arena){0});
}

moekit_status mk_prepacked_bind(struct mk_source *source, struct mk_packed_layer *layer,
                                int64_t expert, moekit_projection projection, moekit_error *error) {
    if (expert >= layer->experts)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the packed file %s: its layer %" PRId64 " has only %" PRId64 " experts",
                       layer->file.path, STALE, layer->index, layer->experts);
    struct mk_prepacked *matrix =
        &layer->matrices[(expert < 0 ? layer->experts : expert) * MK_PROJECTIONS + projection];
    const struct mk_record *record = &matrix->record;
    if (!record->bytes) return refuse(matrix, STALE, "is missing", error);
    if (record->form != mk_source_form(source))
        return refuse(matrix, STALE, "has another shape or format in the model", error);
    if (has_bias(source) && record->offsets.parts[MK_PACKED_BIAS] < 0)
        return refuse(matrix, STALE, "lacks the model's bias", error);
    struct mk_packed packed;
    plan(source, matrix, &packed);
    if (record->layout != mk_layout_identity(&packed))
        return refuse(matrix, "is of another release", "has a layout that this one lacks", error);
    MK_TRY(mk_packed_check(&packed, error));
    if (!mk_packed_offsets_fit(&packed, has_bias(source), &record->offsets, record->bytes))
        return refuse(matrix, DAMAGED, "does not fit its place", error);
    source->prepacked = matrix;
    return MOEKIT_OK;
}

moekit_status mk_prepacked_check_source(const struct mk_source *source,
                                        struct mk_file_window *window, moekit_error *error) {
    struct mk_prepacked *matrix = source->prepacked;
    if (matrix->is_current) return MOEKIT_OK;
    uint64_t stamp = mk_source_stamp(source);
    if (!stamp || stamp != matrix->record.stamp) {
        uint64_t digest = 0;
        MK_TRY(mk_source_digest(source, window, &digest, error));
        if (digest != matrix->record.digest)
            return refuse(matrix, STALE, "has other weights in the model", error);
    }
    matrix->is_current = true;
    return MOEKIT_OK;
}

static moekit_status fetch(const struct mk_prepacked *matrix, uint8_t *run, bool mapped,
                           bool direct, moekit_error *error) {
    const struct mk_file *file = &matrix->layer->file;
    int64_t offset = matrix->layer->start + matrix->record.offset;
    int64_t bytes = matrix->record.bytes;
    if (mapped) {
        /* Touching a mapping past the end of a file that has shrunk would raise a signal. */
        struct mk_file_info now;
        if (mk_descriptor_info(file->descriptor, &now) && now.bytes < offset + bytes)
            return refuse(matrix, "is truncated", "lies past its end", error);
        mk_mapping_prefetch(run, bytes);
        return MOEKIT_OK;
    }
    MK_UNPOISON(run, bytes);
    /* A buffered read fetches whatever the direct read did not, or reports why it cannot. */
    int64_t got = direct ? mk_file_read_direct(file, offset, bytes, run) : 0;
    return mk_file_read(file, offset + got, bytes - got, run + got, error);
}

/* The order indexes the activations, so even a file with the right checksums is not trusted. */
static bool order_is_valid(const struct mk_packed *packed) {
    for (int64_t i = 0; packed->reordered && i < packed->kblocks * MK_KBLOCK; i++)
        if (packed->column_order[i] < -1 || packed->column_order[i] >= packed->columns)
            return false;
    return true;
}

static moekit_status load_weights(const struct mk_source *source, uint8_t *run, bool mapped,
                                  struct mk_file_window *window, struct mk_packed *packed,
                                  moekit_error *error) {
    const struct mk_prepacked *matrix = source->prepacked;
    MK_TRY(mk_prepacked_check_source(source, window, error));
    MK_TRY(fetch(matrix, run, mapped, window->direct, error));
    window->bytes_read += matrix->record.bytes;
    if (mk_checksum(run, matrix->record.bytes, 0) != matrix->record.checksum)
        return refuse(matrix, DAMAGED, "does not match its checksum", error);
    plan(source, matrix, packed);
    mk_packed_attach(packed, has_bias(source), &matrix->record.offsets, run);
    return order_is_valid(packed) ? MOEKIT_OK
                                  : refuse(matrix, DAMAGED, "has no valid column order", error);
}

moekit_status mk_prepacked_read_weights(const struct mk_source *source, uint8_t *run,
                                        struct mk_packed *packed, moekit_error *error) {
    struct mk_file_window window = {0};
    moekit_status status = load_weights(source, run, false, &window, packed, error);
    mk_file_window_free(&window);
    return status;
}

/* Returns a source with the same factor, divisor and bias, and nothing else to read. */
static struct mk_source outer_parts(const struct mk_source *source) {
    static const float unread = 0;
    struct mk_source outer = {moekit_dense_matrix(MOEKIT_F32, source->matrix.rows, 1, &unread),
                              .rescaled = source->rescaled, .multiplier = source->multiplier};
    outer.matrix.group_rows = outer.matrix.group_columns = 1;
    for (int part = MK_FACTOR; part <= MK_BIAS; part++) {
        *mk_matrix_part(&outer.matrix, part) =
            *mk_matrix_part((moekit_matrix *)&source->matrix, part);
        outer.places[part] = source->places[part];
    }
    return outer;
}

static moekit_status read_factor_and_check_bias(const struct mk_source *source,
                                                const struct mk_packed *packed,
                                                struct mk_file_window *window,
                                                moekit_error *error) {
    struct mk_prepacked *matrix = source->prepacked;
    struct mk_source outer = outer_parts(source);
    struct mk_reader reader;
    moekit_status status =
        mk_reader_open_through(&reader, &outer, MOEKIT_QUANTIZE_NONE, window, error);
    if (status == MOEKIT_OK && packed->bias &&
        memcmp(packed->bias, reader.bias, packed->rows * sizeof(float)) != 0)
        status = refuse(matrix, STALE, "has another bias in the model", error);
    if (status == MOEKIT_OK) {
        matrix->factor = reader.factor;
        matrix->has_factor = true;
    }
    mk_reader_close(&reader);
    return status;
}

moekit_status mk_prepacked_load(const struct mk_source *source, uint8_t *run, bool mapped,
                                struct mk_file_window *window, struct mk_packed *packed,
                                moekit_error *error) {
    MK_TRY(load_weights(source, run, mapped, window, packed, error));
    if (!source->prepacked->has_factor)
        MK_TRY(read_factor_and_check_bias(source, packed, window, error));
    packed->factor *= source->prepacked->factor;
    return MOEKIT_OK;
}
