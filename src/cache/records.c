#include "cache/records.h"

#include "base/numbers.h"
#include "os/file_window.h"
#include <moekit/base.h>

/* The formats need a nesting of 2. The rest is for keys that other programs add. */
enum { MOST_LINE_BYTES = 64 << 20, MOST_NESTING = 1024 };

struct lines {
    struct mk_file file;
    struct mk_file_window window;
    json_tokener *tokener;
    int64_t position, number;
};

static bool is_space(uint8_t byte) {
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

/* Feeds the tokener a line, piece by piece. A blank line gives NULL. */
static moekit_status parse_line(struct lines *lines, json_object **record, moekit_error *error) {
    enum { PIECE = 4096 };
    json_tokener_reset(lines->tokener);
    lines->number++;
    bool blank = true;
    for (int64_t start = lines->position; lines->position < lines->file.bytes;) {
        if (lines->position - start > MOST_LINE_BYTES)
            return mk_fail(error, MOEKIT_ERR_LIMIT, "longer than the limit of %d bytes",
                           MOST_LINE_BYTES);
        int64_t bytes = mk_min(PIECE, lines->file.bytes - lines->position);
        const uint8_t *piece = NULL;
        MK_TRY(mk_file_window_view(&lines->window, &lines->file, lines->position, bytes,
                                   lines->file.bytes, &piece, error));
        const uint8_t *end = memchr(piece, '\n', bytes);
        if (end) bytes = end - piece + 1;
        int64_t used = 0;
        if (lines->position == 0 && bytes >= 3 && !memcmp(piece, "\xEF\xBB\xBF", 3)) used = 3;
        lines->position += bytes;
        for (int64_t i = used; blank && i < bytes; i++) blank = is_space(piece[i]);
        if (!blank && !*record) {
            MK_TRY(mk_json_parse(lines->tokener, (const char *)piece + used, (int)(bytes - used),
                                 record, error));
            enum json_tokener_error fault = json_tokener_get_error(lines->tokener);
            if (fault == json_tokener_error_depth)
                return mk_fail(error, MOEKIT_ERR_LIMIT,
                               "JSON nesting is deeper than the limit of %d", MOST_NESTING);
            if (fault != json_tokener_success && fault != json_tokener_continue)
                return mk_fail(error, MOEKIT_ERR_FORMAT, "invalid JSON: %s",
                               json_tokener_error_desc(fault));
            used += (int64_t)json_tokener_get_parse_end(lines->tokener);
        }
        for (; *record && used < bytes; used++)
            if (!is_space(piece[used]))
                return mk_fail(error, MOEKIT_ERR_FORMAT, "more text follows the object");
        if (end) break;
    }
    if (blank || json_object_is_type(*record, json_type_object)) return MOEKIT_OK;
    bool truncated = json_tokener_get_error(lines->tokener) == json_tokener_continue;
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s",
                   truncated ? "it is truncated" : "no JSON object");
}

static moekit_status read_heading(struct lines *lines, const char *format, int version,
                                  moekit_error *error) {
    json_object *heading = NULL;
    moekit_status status = MOEKIT_OK;
    do status = parse_line(lines, &heading, error);
    while (status == MOEKIT_OK && !heading &&
           lines->position < mk_min(lines->file.bytes, MOST_LINE_BYTES));
    if (status == MOEKIT_OK && !heading && lines->position == lines->file.bytes)
        return mk_fail(error, MOEKIT_ERR_FORMAT, "this is no %s file: it is empty", format);
    const char *found = mk_json_string(mk_json_member(heading, "format"));
    int64_t found_version = 0;
    if (status == MOEKIT_ERR_FORMAT ||
        (status == MOEKIT_OK && (!found || strcmp(found, format) != 0)))
        status = mk_fail(error, MOEKIT_ERR_FORMAT, "this is no %s file%s%s", format,
                         found ? ", but " : "", found ? found : "");
    if (status == MOEKIT_OK)
        status = mk_records_integer(mk_json_member(heading, "version"), "version", 1, INT32_MAX,
                                    &found_version, error);
    json_object_put(heading);
    if (found_version <= version) return status;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "version %" PRId64 " needs a newer moekit; this one reads up to %d",
                   found_version, version);
}

moekit_status mk_records_read(const char *path, const char *format, int version,
                              mk_records_visitor *visit, void *context, moekit_error *error) {
    struct lines lines = {0};
    MK_TRY(mk_file_open(&lines.file, path, error));
    lines.tokener = json_tokener_new_ex(MOST_NESTING);
    moekit_status status = lines.tokener ? read_heading(&lines, format, version, error)
                                         : mk_fail_memory(error, "JSON text");
    if (status == MOEKIT_OK && visit && lines.file.bytes > MK_RECORDS_MOST_BYTES)
        status =
            mk_fail(error, MOEKIT_ERR_LIMIT,
                    "the file has %" PRId64 " bytes, past the limit of %d; keep its first lines",
                    lines.file.bytes, MK_RECORDS_MOST_BYTES);
    while (status == MOEKIT_OK && visit && lines.position < lines.file.bytes) {
        json_object *record = NULL;
        status = parse_line(&lines, &record, error);
        if (status == MOEKIT_OK && record) status = visit(record, context, error);
        json_object_put(record);
    }
    /* A value that fails a range check is the file's fault, not the caller's. */
    if (status == MOEKIT_ERR_ARGUMENT) status = MOEKIT_ERR_FORMAT;
    if (status != MOEKIT_OK && error) error->status = status;
    if (status != MOEKIT_OK) mk_add_context(error, "%s: line %" PRId64, path, lines.number);
    if (lines.tokener) json_tokener_free(lines.tokener);
    mk_file_window_free(&lines.window);
    mk_file_close(&lines.file);
    return status;
}

moekit_status mk_records_check_format(const char *path, const char *format, moekit_error *error) {
    return mk_records_read(path, format, INT32_MAX, NULL, NULL, error);
}

moekit_status mk_records_integer(json_object *value, const char *name, int64_t least, int64_t most,
                                 int64_t *integer, moekit_error *error) {
    *integer = json_object_get_int64(value);
    if (json_object_is_type(value, json_type_int) && *integer >= least && *integer <= most)
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "'%s' wants a whole number from %" PRId64 " to %" PRId64 ", not %.40s", name,
                   least, most, value ? json_object_to_json_string(value) : "nothing");
}

static const char *const size_keys[] = {"bytes", "shared_bytes", "file_bytes", "shared_file_bytes"};

moekit_status mk_records_shape(json_object *record, struct mk_layer_shape *shape,
                               moekit_error *error) {
    MK_TRY(mk_records_integer(mk_json_member(record, "index"), "index", 0, INT32_MAX, &shape->index,
                              error));
    MK_TRY(mk_records_integer(mk_json_member(record, "experts"), "experts", 1, MOEKIT_MAX_EXPERTS,
                              &shape->experts, error));
    for (int i = 0; i < MK_COUNT(size_keys); i++)
        MK_TRY(mk_records_integer(mk_json_member(record, size_keys[i]), size_keys[i], i == 0,
                                  (int64_t)1 << 36,
                                  &(i < 2 ? shape->bytes : shape->file_bytes)[i % 2], error));
    return MOEKIT_OK;
}

void mk_records_begin(FILE *stream, const char *format, int version) {
    fprintf(stream, "{\"format\":\"%s\",\"version\":%d}\n", format, version);
}

void mk_records_begin_shape(FILE *stream, const struct mk_layer_shape *shape) {
    fprintf(stream, "{\"index\":%" PRId64 ",\"experts\":%" PRId64, shape->index, shape->experts);
    for (int i = 0; i < MK_COUNT(size_keys); i++)
        fprintf(stream, ",\"%s\":%" PRId64, size_keys[i],
                (i < 2 ? shape->bytes : shape->file_bytes)[i % 2]);
}
