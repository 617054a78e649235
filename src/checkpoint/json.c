#include "checkpoint/json.h"

#include "base/numbers.h"
#include "checkpoint/bounds.h"
#include "checkpoint/foreign.h"
#include <errno.h>
#include <stdlib.h>

static moekit_status allocate(struct mk_json *json, const char *path, int64_t bytes,
                              moekit_error *error) {
    *json = (struct mk_json){.path = path, .bytes = bytes};
    json->text = calloc(bytes + 1, 1);
    json->tokener = json_tokener_new_ex(MK_MAX_NESTING);
    return json->text && json->tokener ? MOEKIT_OK : mk_fail_memory(error, "JSON text");
}

/* Returns the next character that is not white space. */
static char peek(struct mk_json *json) {
    json->position += (int64_t)strspn(json->text + json->position, " \t\r\n");
    return json->text[json->position];
}

static bool accept(struct mk_json *json, char wanted) {
    bool found = peek(json) == wanted;
    json->position += found;
    return found;
}

moekit_status mk_json_open_range(struct mk_json *json, const struct mk_file *file, int64_t offset,
                                 int64_t bytes, moekit_error *error) {
    MK_TRY(allocate(json, file->path, bytes, error));
    return mk_file_read(file, offset, bytes, json->text, error);
}

moekit_status mk_json_open_file(struct mk_json *json, const struct mk_file *file,
                                int64_t most_bytes, moekit_error *error) {
    *json = (struct mk_json){0};
    if (file->bytes > most_bytes)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: its %" PRId64 " bytes are past the limit of %" PRId64, file->path,
                       file->bytes, most_bytes);
    MK_TRY(mk_json_open_range(json, file, 0, file->bytes, error));
    if (strncmp(json->text, "\xEF\xBB\xBF", 3) == 0) json->position = 3;
    return peek(json) == '{' ? MOEKIT_OK
                             : mk_fail_foreign(file, "a JSON object, which starts with '{'", error);
}

moekit_status mk_json_open_text(struct mk_json *json, const char *path, const char *text,
                                moekit_error *error) {
    MK_TRY(allocate(json, path, (int64_t)strlen(text), error));
    memcpy(json->text, text, json->bytes);
    return MOEKIT_OK;
}

void mk_json_close(struct mk_json *json) {
    if (json->tokener) json_tokener_free(json->tokener);
    free(json->text);
    *json = (struct mk_json){0};
}

static moekit_status fail_syntax(const struct mk_json *json, const char *cause,
                                 moekit_error *error) {
    int64_t line = 1;
    int64_t column = 1;
    for (int64_t i = 0; i < json->position; i++) {
        line += json->text[i] == '\n';
        column = json->text[i] == '\n' ? 1 : column + 1;
    }
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: invalid JSON at line %" PRId64 ", column %" PRId64 ": %s", json->path, line,
                   column, json->position < json->bytes ? cause : "the text is truncated");
}

moekit_status mk_json_parse(json_tokener *tokener, const char *text, int bytes, json_object **value,
                            moekit_error *error) {
    errno = 0;
    *value = json_tokener_parse_ex(tokener, text, bytes);
    /* json-c before 0.17 reports a failed allocation as success, with a part of the value. */
    if (errno != ENOMEM) return MOEKIT_OK;
    json_object_put(*value);
    *value = NULL;
    return mk_fail_memory(error, "parsing JSON");
}

static moekit_status parse(struct mk_json *json, int64_t most_bytes, json_object **value,
                           moekit_error *error) {
    int64_t left = json->bytes - json->position;
    json_tokener_reset(json->tokener);
    moekit_status status = mk_json_parse(json->tokener, json->text + json->position,
                                         (int)mk_min(left, most_bytes), value, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", json->path);
    MK_TRY(status);
    json->position += (int64_t)json_tokener_get_parse_end(json->tokener);
    enum json_tokener_error fault = json_tokener_get_error(json->tokener);
    if (fault == json_tokener_success) return MOEKIT_OK;
    if (fault == json_tokener_error_depth)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: JSON nesting is deeper than the limit of %d",
                       json->path, MK_MAX_NESTING);
    if (fault == json_tokener_continue && left > most_bytes)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: a JSON entry is longer than the limit of %" PRId64 " bytes", json->path,
                       most_bytes);
    return fail_syntax(json, json_tokener_error_desc(fault), error);
}

moekit_status mk_json_value(struct mk_json *json, json_object **value, moekit_error *error) {
    return parse(json, peek(json) == '"' ? json->bytes : MK_MAX_ENTRY_BYTES, value, error);
}

static moekit_status visit_member(struct mk_json *json, mk_json_visitor *visit, void *context,
                                  moekit_error *error) {
    if (peek(json) != '"') return fail_syntax(json, "expected a quoted name", error);
    json_object *key;
    MK_TRY(parse(json, MK_MAX_ENTRY_BYTES, &key, error));
    const char *name = mk_json_string(key);
    moekit_status status;
    if (!name) status = mk_fail_memory(error, "JSON text");
    else if (strlen(name) != (size_t)json_object_get_string_len(key))
        status = fail_syntax(json, "a name holds a NUL character", error);
    else if (!accept(json, ':')) status = fail_syntax(json, "expected ':'", error);
    else status = visit(json, name, context, error);
    json_object_put(key);
    return status;
}

moekit_status mk_json_members(struct mk_json *json, mk_json_visitor *visit, void *context,
                              moekit_error *error) {
    if (peek(json) == 'n') {
        json_object *null;
        moekit_status status = mk_json_value(json, &null, error);
        json_object_put(null);
        return status;
    }
    if (!accept(json, '{')) return fail_syntax(json, "expected an object", error);
    if (accept(json, '}')) return MOEKIT_OK;
    do MK_TRY(visit_member(json, visit, context, error));
    while (accept(json, ','));
    return accept(json, '}') ? MOEKIT_OK : fail_syntax(json, "expected ',' or '}'", error);
}

/* Some writers pad a header with NULs in place of spaces. */
static moekit_status check_end(struct mk_json *json, moekit_error *error) {
    while (peek(json) == '\0' && json->position < json->bytes) json->position++;
    if (json->position == json->bytes) return MOEKIT_OK;
    return fail_syntax(json, "more text follows the object", error);
}

moekit_status mk_json_document(struct mk_json *json, mk_json_visitor *visit, void *context,
                               moekit_error *error) {
    MK_TRY(mk_json_members(json, visit, context, error));
    return check_end(json, error);
}

/* Estimates the size of json-c's tree from the punctuation. It counts that within strings too,
 * which errs on the safe side. */
static moekit_status check_tree_size(const struct mk_json *json, moekit_error *error) {
    int64_t objects = 0;
    int64_t values = 0;
    for (int64_t i = 0; i < json->bytes; i++) {
        objects += json->text[i] == '{' || json->text[i] == '[';
        values += json->text[i] == ',';
    }
    if (objects <= MK_MAX_CONFIG_OBJECTS && values < MK_MAX_CONFIG_VALUES) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_LIMIT,
                   "%s: past the limit of %d objects and lists, or of %d values", json->path,
                   MK_MAX_CONFIG_OBJECTS, MK_MAX_CONFIG_VALUES);
}

static moekit_status parse_config(struct mk_json *json, const struct mk_file *file,
                                  json_object **config, moekit_error *error) {
    MK_TRY(mk_json_open_file(json, file, MK_MAX_CONFIG_BYTES, error));
    MK_TRY(check_tree_size(json, error));
    MK_TRY(parse(json, json->bytes, config, error));
    return check_end(json, error);
}

moekit_status mk_json_read_config(const char *path, json_object **config, moekit_error *error) {
    struct mk_file file;
    struct mk_json json;
    *config = NULL;
    MK_TRY(mk_file_open(&file, path, error));
    moekit_status status = parse_config(&json, &file, config, error);
    mk_json_close(&json);
    mk_file_close(&file);
    if (status != MOEKIT_OK) {
        json_object_put(*config);
        *config = NULL;
    }
    return status;
}

moekit_status mk_json_set(json_object *object, const char *key, json_object *value,
                          moekit_error *error) {
    if (value && json_object_object_add(object, key, value) == 0) return MOEKIT_OK;
    json_object_put(value);
    return mk_fail_memory(error, "a checkpoint's keys");
}

bool mk_json_is_set(json_object *value) {
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    if (json_object_is_type(value, json_type_array)) return mk_json_length(value) > 0;
    return json_object_get_boolean(value);
}
