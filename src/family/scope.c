#include "family/scope.h"

#include "checkpoint/adapter.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

moekit_status mk_scope_open(struct mk_scope *scope, const struct mk_catalog *catalog, int64_t layer,
                            moekit_error *error) {
    *scope = (struct mk_scope){.catalog = catalog, .layer = layer, .error = error};
    scope->taken = calloc(catalog->checkpoint.tensors.count / 8 + 1, 1);
    return scope->taken ? MOEKIT_OK : mk_fail_memory(error, "a layer's description");
}

moekit_status mk_scope_close(struct mk_scope *scope) {
    free(scope->taken);
    scope->taken = NULL;
    return scope->status;
}

void mk_refuse(struct mk_scope *scope, moekit_status status, const char *format, ...) {
    if (!mk_scope_ok(scope)) return;
    char message[sizeof scope->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    scope->status = mk_fail(scope->error, status, "%s", message);
}

struct mk_name mk_name(const char *format, ...) {
    struct mk_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

bool mk_next_word(const char **list, struct mk_name *word) {
    if (!*list || !**list) return false;
    size_t length = strcspn(*list, " ");
    *word = mk_name("%.*s", (int)length, *list);
    *list += length + strspn(*list + length, " ");
    return true;
}

struct mk_name mk_full_name(const struct mk_scope *scope, const char *stem, const char *suffix) {
    return mk_name("%s%" PRId64 ".%s%s", scope->catalog->layer_prefix, scope->layer, stem, suffix);
}

const struct mk_tensor *mk_peek(const struct mk_scope *scope, const char *stem,
                                const char *suffix) {
    struct mk_name name = mk_full_name(scope, stem, suffix);
    return mk_tensors_find(&scope->catalog->checkpoint.tensors, name.text);
}

static bool is_taken(const struct mk_scope *scope, int64_t index) {
    return scope->taken[index / 8] >> (index % 8) & 1;
}

static void mark_taken(struct mk_scope *scope, int64_t index) {
    scope->taken[index / 8] |= (uint8_t)(1U << (index % 8));
}

const struct mk_tensor *mk_take(struct mk_scope *scope, const char *stem, const char *suffix) {
    const struct mk_tensor *tensor = mk_peek(scope, stem, suffix);
    if (!tensor) return NULL;
    int64_t index = tensor - scope->catalog->checkpoint.tensors.items;
    if (is_taken(scope, index)) return NULL;
    mark_taken(scope, index);
    return tensor;
}

const struct mk_tensor *mk_require(struct mk_scope *scope, const char *stem, const char *suffix) {
    const struct mk_tensor *tensor = mk_take(scope, stem, suffix);
    if (tensor) return tensor;
    struct mk_name name = mk_full_name(scope, stem, suffix);
    mk_refuse(scope, MOEKIT_ERR_FORMAT, "tensor '%s' is missing", name.text);
    return NULL;
}

void mk_pass_over(struct mk_scope *scope, const char *stem) {
    const struct mk_catalog *catalog = scope->catalog;
    struct mk_name start = mk_full_name(scope, stem, "");
    size_t length = strlen(start.text);
    for (int32_t link = catalog->first_in_layer[scope->layer]; link;
         link = catalog->next_in_layer[link - 1])
        if (strncmp(catalog->checkpoint.tensors.items[link - 1].name, start.text, length) == 0)
            mark_taken(scope, link - 1);
}

void mk_refuse_untaken(struct mk_scope *scope, const char *stem) {
    const struct mk_catalog *catalog = scope->catalog;
    struct mk_name start = mk_full_name(scope, stem, "");
    size_t length = strlen(start.text);
    for (int32_t link = catalog->first_in_layer[scope->layer]; link && mk_scope_ok(scope);
         link = catalog->next_in_layer[link - 1]) {
        const char *name = catalog->checkpoint.tensors.items[link - 1].name;
        if (!is_taken(scope, link - 1) && strncmp(name, start.text, length) == 0)
            mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                      "unexpected tensor '%s': it has no known place in a %s layer of these sizes "
                      "and formats, and leaving it out could change the result",
                      name, catalog->family_name);
    }
}

void mk_refuse_adapted(struct mk_scope *scope, const char *const *modules) {
    const char *cause =
        mk_adapter_touches(scope->catalog->checkpoint.adapter, scope->layer, modules);
    if (cause)
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "the adapter beside the weights may change this layer ('%s'): merge it, or "
                  "remove " MK_ADAPTER_CONFIG " to run the weights as they are",
                  cause);
}
