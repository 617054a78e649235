/* The state of reading one layer's keys and tensors. The first refusal is kept, and later calls
 * return harmless values, so a family's rules can be written one after another without checks
 * between them. */
#ifndef MK_FAMILY_SCOPE_H
#define MK_FAMILY_SCOPE_H

#include "family/catalog.h"

struct mk_scope {
    const struct mk_catalog *catalog; /* may be NULL for reading a config's keys */
    int64_t layer;
    uint8_t *taken; /* one bit per tensor, set once it has been used */
    moekit_status status;
    moekit_error *error;
};

moekit_status mk_scope_open(struct mk_scope *scope, const struct mk_catalog *catalog, int64_t layer,
                            moekit_error *error);

/* Returns the status of the first refusal. */
moekit_status mk_scope_close(struct mk_scope *scope);

static inline bool mk_scope_ok(const struct mk_scope *scope) { return scope->status == MOEKIT_OK; }

MK_PRINTF(3) void mk_refuse(struct mk_scope *scope, moekit_status status, const char *format, ...);

struct mk_name {
    char text[MK_MAX_NAME_BYTES + 1];
};

MK_PRINTF(1) struct mk_name mk_name(const char *format, ...);

/* Takes the next word off a list with spaces between its words. Returns false at the list's end,
 * and for a NULL list. */
bool mk_next_word(const char **list, struct mk_name *word);

/* A tensor's name is the layer's prefix, its number, a dot, `stem` and `suffix`. */
struct mk_name mk_full_name(const struct mk_scope *scope, const char *stem, const char *suffix);

/* Looks a tensor up. Returns NULL if there is none. */
const struct mk_tensor *mk_peek(const struct mk_scope *scope, const char *stem, const char *suffix);

/* Looks a tensor up and marks it as used. Returns NULL if there is none, or if it was taken
 * before. */
const struct mk_tensor *mk_take(struct mk_scope *scope, const char *stem, const char *suffix);

/* The same, but a missing tensor is a refusal. */
const struct mk_tensor *mk_require(struct mk_scope *scope, const char *stem, const char *suffix);

/* Marks all tensors that start with `stem` as used. */
void mk_pass_over(struct mk_scope *scope, const char *stem);

/* Refuses any tensor that starts with `stem` and was not taken: it would change the result in some
 * way that moekit does not know. */
void mk_refuse_untaken(struct mk_scope *scope, const char *stem);

/* Refuses an adapter on a module whose name within the layer starts with one of `modules`, which
 * ends with NULL. */
void mk_refuse_adapted(struct mk_scope *scope, const char *const *modules);

#endif
