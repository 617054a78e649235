/* Typed values from config.json or from a GGUF file's keys. A null counts as absent. In GGUF, a
 * list holds one value per layer, and in config.json, per_layer_config does. After a refusal, a
 * call still returns a value within its allowed range. */
#ifndef MK_FAMILY_KEYS_H
#define MK_FAMILY_KEYS_H

#include "family/scope.h"

#define MK_NO_FALLBACK INT64_MIN

struct mk_keys {
    struct mk_scope *scope;
    json_object *object; /* NULL stands for an object with no keys */
    const char *prefix;
    bool by_layer; /* a list holds one value per layer, as it always does in GGUF */
};

static inline struct mk_keys mk_keys_by_layer(struct mk_keys keys) {
    keys.by_layer = true;
    return keys;
}

/* Returns the language model's keys. */
static inline struct mk_keys mk_keys_of(struct mk_scope *scope) {
    return (struct mk_keys){scope, scope->catalog->keys, .prefix = scope->catalog->key_prefix};
}

/* Returns NULL if the key is absent. */
json_object *mk_key(struct mk_keys keys, const char *name);

/* Says whether the key is there and null, for the few keys where that differs from being absent. */
bool mk_key_is_null(struct mk_keys keys, const char *name);

/* Returns the name under which a key is stated, or its first if it is absent. `names` has spaces
 * between its spellings; if it is NULL, `usual` is used. transformers takes them for one key, so
 * one that a layer overrides comes first. */
struct mk_name mk_key_spelling(struct mk_keys keys, const char *names, const char *usual);

/* The same, but spellings that disagree are refused. This is for keys that no shape confirms. */
struct mk_name mk_key_sole_spelling(struct mk_keys keys, const char *names, const char *usual);

/* Returns the keys of a nested object. */
struct mk_keys mk_key_object(struct mk_keys keys, const char *name);

/* Returns NULL if the key is absent. */
json_object *mk_key_list(struct mk_keys keys, const char *name);

/* Also takes a whole number that is written as a float. */
int64_t mk_key_integer(struct mk_keys keys, const char *name, int64_t fallback, int64_t least,
                       int64_t most);

/* Reads a required integer from 1 to `most`, which is one of moekit's limits. */
int64_t mk_key_size(struct mk_keys keys, const char *name, int64_t most);

/* These two read a finite number: the first above 0, the second at least 0. With a negative
 * fallback, the key is required. */
float mk_key_positive(struct mk_keys keys, const char *name, float fallback);
float mk_key_nonnegative(struct mk_keys keys, const char *name, float fallback);

bool mk_key_flag(struct mk_keys keys, const char *name, bool fallback);

/* Returns NULL if the key is absent. */
const char *mk_key_string(struct mk_keys keys, const char *name);

/* Returns the value's index among `choices`, ignoring letter case, or 0 if the key is absent.
 * `choices` ends with NULL. */
int mk_key_choice(struct mk_keys keys, const char *name, const char *const *choices);

#define MK_CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

#endif
