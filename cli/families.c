#include "command.h"
#include "json.h"
#include "summary.h"
#include <moekit/model.h>
#include <string.h>

static json_object *words_json(const char *words) {
    json_object *list = json_object_new_array();
    for (size_t length; *words; words += length + strspn(words + length, " ")) {
        length = strcspn(words, " ");
        json_object_array_add(list, json_object_new_string_len(words, (int)length));
    }
    return list;
}

static void print_as_json(const moekit_family_info *family) {
    json_object *object = json_object_new_object();
    put_text(object, "name", family->name);
    json_object_object_add(object, "model_types", words_json(family->model_types));
    json_object_object_add(object, "architectures", words_json(family->architectures));
    put_text(object, "refusal", family->refusal);
    if (!family->refusal) {
        put_text(object, "score", score_name(family->score));
        put_text(object, "activation", activation_name(family->activation));
        put_bool(object, "gated", family->gated);
    }
    print_json(object);
}

static void print_text(const moekit_family_info *family) {
    printf("%s\n", family->name);
    if (*family->model_types) printf("  model_type  %s\n", family->model_types);
    if (*family->architectures) printf("  GGUF        %s\n", family->architectures);
    if (family->refusal) printf("  refused     %s\n", family->refusal);
}

static moekit_status list(const struct arguments *arguments, moekit_error *error) {
    for (int64_t i = 0; i < moekit_family_count(); i++) {
        moekit_family_info family = moekit_default_family_info();
        MK_TRY(moekit_family_describe(i, &family, error));
        (arguments->flags[FLAG_JSON] ? print_as_json : print_text)(&family);
    }
    return MOEKIT_OK;
}

const struct command families_command = {
    .name = "families",
    .usage = "[--json]",
    .summary = "list the model families that moekit runs, and those that it refuses",
    .details = "Lists each family with its model types in config.json and its GGUF architectures.\n"
               "For one that moekit cannot run, it gives the reason.",
    .no_operand = true,
    .optional = BIT(JSON),
    .own_help = {[FLAG_JSON] = {NULL, "print a line of JSON for each family"}},
    .run = list,
};
