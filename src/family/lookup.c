/* Finds a row of the table of families, and shows the table to the library's users. */
#include "base/sized.h"
#include "family/families.h"
#include <moekit/model.h>
#include <stdio.h>

static bool is_listed(const char *name, const char *list) {
    for (struct mk_name word; mk_next_word(&list, &word);)
        if (strcmp(word.text, name) == 0) return true;
    return false;
}

/* The text model of a multimodal one has that one's type with "_text" at the end. */
static struct mk_name plain_name(enum mk_container container, const char *name) {
    struct mk_name plain = mk_name("%s", name);
    char *end = strrchr(plain.text, '_');
    if (container != MK_GGUF && end && strcmp(end, "_text") == 0) *end = 0;
    return plain;
}

const struct mk_family *mk_family_find(enum mk_container container, const char *name) {
    struct mk_name plain = plain_name(container, name);
    for (const struct mk_family *row = mk_families; row < mk_families + mk_family_count; row++)
        if (is_listed(plain.text, container == MK_GGUF ? row->architectures : row->model_types))
            return row;
    return NULL;
}

void mk_family_choose(struct mk_scope *scope, struct mk_catalog *catalog, const char *name) {
    enum mk_container container = catalog->checkpoint.container;
    const struct mk_family *family = mk_family_find(container, name);
    if (!family || family->refusal) {
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED, "%s '%.100s' is not supported: %s",
                  container == MK_GGUF ? "architecture" : "model_type", name,
                  family ? family->refusal
                         : "it is a dense model, or an MoE family that moekit does not know");
        return;
    }
    struct mk_name plain = plain_name(container, name);
    catalog->family = family;
    snprintf(catalog->family_name, sizeof catalog->family_name, "%.31s", plain.text);
}

int64_t moekit_family_count(void) { return mk_family_count; }

moekit_status moekit_family_describe(int64_t index, moekit_family_info *info, moekit_error *error) {
    MK_REQUIRE(info, error);
    MK_TRY(mk_check_range("the family's index", index, 0, mk_family_count - 1, error));
    const struct mk_family *family = &mk_families[index];
    moekit_family_info whole = {
        .size = sizeof whole,
        .name = family->name,
        .model_types = family->model_types ? family->model_types : "",
        .architectures = family->architectures ? family->architectures : "",
        .refusal = family->refusal,
        .score = family->score,
        .activation = family->activation,
        .gated = !family->ungated,
    };
    MK_SIZED_FILL(moekit_family_info, info, &whole);
    return MOEKIT_OK;
}
