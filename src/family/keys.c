#include "family/keys.h"

#include <float.h>
#include <math.h>
#include <strings.h>

static bool is_number(const json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

static struct mk_name show(json_object *value) {
    if (is_number(value)) return mk_name("%.15g", json_object_get_double(value));
    if (mk_json_string(value)) return mk_name("\"%.100s\"", mk_json_string(value));
    return mk_name("a JSON %s", json_type_to_name(json_object_get_type(value)));
}

static void refuse_value(struct mk_keys keys, moekit_status status, const char *name,
                         json_object *value, const char *wanted) {
    struct mk_name shown = show(value);
    mk_refuse(keys.scope, status, "key '%s%s' is %s, but must be %s", keys.prefix, name, shown.text,
              wanted);
}

/* Returns the object that decides a key for the scope's layer. */
static json_object *holder(struct mk_keys keys, const char *key) {
    const struct mk_catalog *catalog = keys.scope->catalog;
    if (!catalog || keys.object != catalog->keys) return keys.object;
    json_object *own = catalog->layer_keys[keys.scope->layer];
    return json_object_object_get_ex(own, key, NULL) ? own : keys.object;
}

bool mk_key_is_null(struct mk_keys keys, const char *name) {
    struct mk_name key = mk_name("%s%s", keys.prefix, name);
    json_object *value;
    return json_object_object_get_ex(holder(keys, key.text), key.text, &value) && !value;
}

json_object *mk_key(struct mk_keys keys, const char *name) {
    const struct mk_catalog *catalog = keys.scope->catalog;
    struct mk_name key = mk_name("%s%s", keys.prefix, name);
    json_object *value = mk_json_member(holder(keys, key.text), key.text);
    if (!catalog || !(keys.by_layer || catalog->checkpoint.container == MK_GGUF) ||
        !json_object_is_type(value, json_type_array))
        return value;
    if (catalog->layer_count > 0 && mk_json_length(value) >= catalog->layer_count)
        return json_object_array_get_idx(value, keys.scope->layer);
    mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
              "key '%s' is an array, but not one with a number for each layer", key.text);
    return NULL;
}

struct mk_name mk_key_spelling(struct mk_keys keys, const char *names, const char *usual) {
    if (!names) names = usual;
    struct mk_name name;
    for (const char *rest = names; mk_next_word(&rest, &name);)
        if (holder(keys, name.text) != keys.object) return name;
    for (const char *rest = names; mk_next_word(&rest, &name);)
        if (mk_key(keys, name.text)) return name;
    for (const char *rest = names; mk_next_word(&rest, &name);)
        if (mk_key_is_null(keys, name.text)) return name;
    mk_next_word(&names, &name);
    return name;
}

static bool agree(json_object *a, json_object *b) {
    if (is_number(a) || is_number(b)) return json_object_get_double(a) == json_object_get_double(b);
    return json_object_equal(a, b);
}

struct mk_name mk_key_sole_spelling(struct mk_keys keys, const char *names, const char *usual) {
    struct mk_name chosen = mk_key_spelling(keys, names, usual);
    struct mk_name other;
    for (const char *rest = names ? names : usual; mk_next_word(&rest, &other);) {
        json_object *value = mk_key(keys, other.text);
        if (value && holder(keys, other.text) == holder(keys, chosen.text) &&
            !agree(value, mk_key(keys, chosen.text)))
            mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                      "keys '%s' and '%s' mean the same, but have different values", chosen.text,
                      other.text);
    }
    return chosen;
}

static json_object *typed(struct mk_keys keys, const char *name, json_type type,
                          const char *wanted) {
    json_object *value = mk_key(keys, name);
    if (!value || json_object_is_type(value, type)) return value;
    refuse_value(keys, MOEKIT_ERR_FORMAT, name, value, wanted);
    return NULL;
}

struct mk_keys mk_key_object(struct mk_keys keys, const char *name) {
    return (struct mk_keys){keys.scope, typed(keys, name, json_type_object, "an object"),
                            .prefix = ""};
}

json_object *mk_key_list(struct mk_keys keys, const char *name) {
    return typed(keys, name, json_type_array, "a list");
}

const char *mk_key_string(struct mk_keys keys, const char *name) {
    return mk_json_string(typed(keys, name, json_type_string, "a string"));
}

int64_t mk_key_integer(struct mk_keys keys, const char *name, int64_t fallback, int64_t least,
                       int64_t most) {
    json_object *value = mk_key(keys, name);
    if (!value && fallback != MK_NO_FALLBACK) return fallback;
    if (!value) {
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT, "key '%s%s' is missing", keys.prefix, name);
        return least;
    }
    double number = is_number(value) ? json_object_get_double(value) : NAN;
    if (number >= (double)least && number <= (double)most && number == floor(number))
        return (int64_t)number;
    struct mk_name wanted = mk_name("a whole number from %" PRId64 " to %" PRId64, least, most);
    refuse_value(keys, MOEKIT_ERR_FORMAT, name, value, wanted.text);
    return least;
}

int64_t mk_key_size(struct mk_keys keys, const char *name, int64_t most) {
    json_object *value = mk_key(keys, name);
    if (is_number(value) && json_object_get_double(value) > (double)most) {
        struct mk_name wanted = mk_name("within the limit of %" PRId64, most);
        refuse_value(keys, MOEKIT_ERR_LIMIT, name, value, wanted.text);
    }
    return mk_key_integer(keys, name, MK_NO_FALLBACK, 1, most);
}

static float real(struct mk_keys keys, const char *name, float fallback, bool zero_allowed) {
    json_object *value = mk_key(keys, name);
    if (!value && fallback < 0)
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT, "key '%s%s' is missing", keys.prefix, name);
    fallback = fabsf(fallback);
    if (!value) return fallback;
    double number = is_number(value) ? json_object_get_double(value) : NAN;
    if ((number >= FLT_MIN && number <= FLT_MAX) || (zero_allowed && number == 0))
        return (float)number;
    refuse_value(keys, MOEKIT_ERR_FORMAT, name, value,
                 zero_allowed ? "a finite number from 0 up" : "a finite number above 0");
    return fallback;
}

float mk_key_positive(struct mk_keys keys, const char *name, float fallback) {
    return real(keys, name, fallback, false);
}

float mk_key_nonnegative(struct mk_keys keys, const char *name, float fallback) {
    return real(keys, name, fallback, true);
}

bool mk_key_flag(struct mk_keys keys, const char *name, bool fallback) {
    json_object *value = mk_key(keys, name);
    if (!value) return fallback;
    if (json_object_is_type(value, json_type_boolean)) return json_object_get_boolean(value);
    double number = is_number(value) ? json_object_get_double(value) : NAN;
    if (number != 0 && number != 1)
        refuse_value(keys, MOEKIT_ERR_FORMAT, name, value, "true or false");
    return number == 1;
}

int mk_key_choice(struct mk_keys keys, const char *name, const char *const *choices) {
    const char *value = mk_key_string(keys, name);
    if (!value) return 0;
    struct mk_name known = {""};
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(value, choices[i]) == 0) return i;
        known = mk_name("%s%s%s", known.text, i ? ", " : "", choices[i]);
    }
    mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
              "key '%s%s' is \"%.100s\", which is not supported here (supported: %s)", keys.prefix,
              name, value, known.text);
    return 0;
}
