/* Reads JSON in bounded memory. Headers and indexes are read one member at a time, since json-c's
 * tree of a whole one would take over a kilobyte per tensor. */
#ifndef MK_CHECKPOINT_JSON_H
#define MK_CHECKPOINT_JSON_H

#include "os/file.h"
#include <json-c/json.h>

/* A text and a position in it. */
struct mk_json {
    const char *path; /* for messages */
    char *text;       /* with a NUL after its last byte */
    int64_t bytes, position;
    json_tokener *tokener;
};

/* After any of these three, call mk_json_close() whether it succeeded or not. */
moekit_status mk_json_open_range(struct mk_json *json, const struct mk_file *file, int64_t offset,
                                 int64_t bytes, moekit_error *error);
moekit_status mk_json_open_file(struct mk_json *json, const struct mk_file *file,
                                int64_t most_bytes, moekit_error *error);
moekit_status mk_json_open_text(struct mk_json *json, const char *path, const char *text,
                                moekit_error *error);
void mk_json_close(struct mk_json *json);

/* Must consume the member's value, with mk_json_value() or mk_json_members(). */
typedef moekit_status mk_json_visitor(struct mk_json *json, const char *key, void *context,
                                      moekit_error *error);

/* Visits the members of the object at the position. A null has none. */
moekit_status mk_json_members(struct mk_json *json, mk_json_visitor *visit, void *context,
                              moekit_error *error);

/* The same for an object that is the whole text. */
moekit_status mk_json_document(struct mk_json *json, mk_json_visitor *visit, void *context,
                               moekit_error *error);

/* Parses the value at the position. The caller releases it with json_object_put(). JSON's null
 * gives NULL. */
moekit_status mk_json_value(struct mk_json *json, json_object **value, moekit_error *error);

/* Reads a whole file that holds one object. */
moekit_status mk_json_read_config(const char *path, json_object **config, moekit_error *error);

/* Sets a member, and takes ownership of `value` even on failure. A NULL value counts as a failed
 * allocation. */
moekit_status mk_json_set(json_object *object, const char *key, json_object *value,
                          moekit_error *error);

/* Calls json_tokener_parse_ex(), and fails if that ran out of memory. The tokener still holds any
 * other error. */
moekit_status mk_json_parse(json_tokener *tokener, const char *text, int bytes, json_object **value,
                            moekit_error *error);

/* Returns NULL unless the value is a string. Unlike json-c's function, it never writes to the
 * value. */
static inline const char *mk_json_string(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

/* Returns NULL if the member is absent or null, or if `object` is not an object. */
static inline json_object *mk_json_member(const json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

/* Says whether a value is true as Python sees it: not null, false, zero or empty. */
bool mk_json_is_set(json_object *value);

/* Returns 0 unless the value is an array. */
static inline int64_t mk_json_length(const json_object *value) {
    if (!json_object_is_type(value, json_type_array)) return 0;
    return (int64_t)json_object_array_length(value);
}

#endif
