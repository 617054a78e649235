#include "choices.h"

#include "options/settings.h"

static moekit_status find_name(const char *const *names, const char *name, int *index,
                               moekit_error *error) {
    for (*index = 0; names[*index]; ++*index)
        if (!strcmp(name, names[*index])) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "unknown value '%s'", name);
}

moekit_status find_precision(const char *name, moekit_precision *precision, moekit_error *error) {
    int index = 0;
    MK_TRY(find_name(mk_precision_names, name, &index, error));
    *precision = index;
    return MOEKIT_OK;
}

static const char *value_of(const char *text, const char *key) {
    size_t length = strlen(key);
    return !strncmp(text, key, length) && text[length] == '=' ? text + length + 1 : NULL;
}

moekit_status choose_option(const char *text, moekit_options *options, moekit_error *error) {
    if (value_of(text, "precision"))
        return find_precision(value_of(text, "precision"), &options->precision, error);
    if (value_of(text, "isa")) {
        options->isa = value_of(text, "isa");
        return MOEKIT_OK;
    }
    if (!value_of(text, "codebooks"))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "'%s' sets none of isa, precision and codebooks",
                       text);
    int index = 0;
    MK_TRY(find_name(mk_codebooks_names, value_of(text, "codebooks"), &index, error));
    options->codebooks = index;
    return MOEKIT_OK;
}
