/* Shorthands for building JSON with json-c. */
#ifndef MK_CLI_JSON_H
#define MK_CLI_JSON_H

#include "base/error.h"
#include <json-c/json.h>
#include <math.h>
#include <stdio.h>

static inline void put_integer(json_object *object, const char *key, int64_t value) {
    json_object_object_add(object, key, json_object_new_int64(value));
}

static inline void put_text(json_object *object, const char *key, const char *text) {
    json_object_object_add(object, key, text ? json_object_new_string(text) : NULL);
}

static inline void put_bool(json_object *object, const char *key, bool value) {
    json_object_object_add(object, key, json_object_new_boolean(value));
}

/* To the digits of a float. JSON has no NaN or infinity, so they become null. */
static inline void put_real(json_object *object, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.7g", value);
    json_object_object_add(object, key,
                           isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

/* Prints the object as one line, and frees it. */
static inline void print_json(json_object *object) {
    puts(json_object_to_json_string_ext(object, JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(object);
}

#endif
