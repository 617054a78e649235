#include "overwrites.h"

#include "base/numbers.h"
#include "checkpoint/paths.h"
#include "os/atomic_file.h"
#include "os/file.h"

/* What an output would replace. */
enum contents {
    NOTHING_TO_LOSE, /* a new or empty file, a device or a pipe */
    EARLIER_OUTPUT,  /* an array, a trace or a profile */
    MODEL_WEIGHTS,
    OTHER_CONTENTS,
};

/* By the first bytes, since a model's files may have any name. */
static enum contents contents_of(const char *path) {
    struct mk_file_info info;
    if (!mk_path_info(path, &info) || info.kind != MK_REGULAR_FILE || !info.bytes)
        return NOTHING_TO_LOSE;
    struct mk_file file;
    if (mk_file_open(&file, path, NULL) != MOEKIT_OK) return OTHER_CONTENTS;
    char start[128] = {0};
    moekit_status status =
        mk_file_read(&file, 0, mk_min(file.bytes, sizeof start - 1), start, NULL);
    mk_file_close(&file);
    if (status != MOEKIT_OK) return OTHER_CONTENTS;

    uint64_t header_bytes = 0; /* safetensors has no magic number: a length, and then JSON */
    memcpy(&header_bytes, start, sizeof header_bytes);
    bool safetensors =
        header_bytes < (uint64_t)info.bytes && start[8] && strchr("{ \t\r\n", start[8]);
    if (safetensors || !memcmp(start, "GGUF", 4)) return MODEL_WEIGHTS;
    bool ours = !memcmp(start, "\x93NUMPY", 6) || strstr(start, "\"moekit-trace\"") ||
                strstr(start, "\"moekit-profile\"");
    return ours ? EARLIER_OUTPUT : OTHER_CONTENTS;
}

/* False for a GGUF file, whose neighbours are no part of it. */
static bool find_checkpoint_folder(const char *model, struct mk_path *folder) {
    struct mk_file_info info;
    if (!mk_path_info(model, &info)) return false;
    if (info.kind == MK_FOLDER) return mk_path_format(folder, NULL, "%s", model) == MOEKIT_OK;
    mk_parent_folder(model, folder->text);
    return mk_has_suffix(model, ".safetensors") || mk_has_suffix(model, ".json");
}

/* In a Hugging Face cache, a folder's entries are links to files that lie elsewhere. */
static bool folder_holds_file(const char *folder, const char *path) {
    struct mk_folder_entries entries;
    if (!mk_list_folder(folder, &entries)) return false;
    bool found = false;
    for (int i = 0; !found && i < entries.count; i++) {
        struct mk_path member;
        found = mk_path_format(&member, NULL, "%s/%s", folder, entries.names[i]) == MOEKIT_OK &&
                mk_same_file(member.text, path);
    }
    mk_folder_entries_free(&entries);
    return found;
}

/* People keep inputs and results beside a model, so those may be replaced. Its config, index and
 * tokenizer may not, and a new file must not pass for a shard or an index on the next run. */
static bool belongs_to_checkpoint(const struct mk_atomic_file *output, enum contents contents,
                                  const char *model) {
    struct mk_path folder;
    if (!find_checkpoint_folder(model, &folder)) return false;
    if (contents == OTHER_CONTENTS) return folder_holds_file(folder.text, output->name);
    struct mk_path parent;
    mk_parent_folder(output->path, parent.text);
    return mk_same_file(parent.text, folder.text) && (mk_has_suffix(output->path, ".safetensors") ||
                                                      mk_has_suffix(output->path, ".index.json"));
}

static moekit_status refuse(enum flag flag, const char *path, const char *what,
                            moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is %s: give --%s another name", path, what,
                   flag_name(flag));
}

static moekit_status spare_inputs(const struct command *command, const struct arguments *arguments,
                                  enum flag flag, const struct mk_atomic_file *output,
                                  moekit_error *error) {
    enum contents contents = contents_of(output->name);
    /* The packer itself sees to it that it replaces only a packed file. */
    if (command == &pack_command) contents = EARLIER_OUTPUT;
    if (contents == MODEL_WEIGHTS)
        return refuse(flag, output->name, "a file of a model's weights", error);
    const char *operand = arguments->model;
    if (operand && !command->operand && belongs_to_checkpoint(output, contents, operand))
        return refuse(flag, output->name, "part of the checkpoint, or named like one", error);
    if (contents == NOTHING_TO_LOSE) return MOEKIT_OK;
    if (operand && mk_same_file(output->name, operand))
        return refuse(flag, output->name, command->operand ? "the trace itself" : "the model",
                      error);
    for (enum flag input = 0; input < FLAG_COUNT; input++) {
        const char *path = INPUT_FLAGS >> input & 1 ? arguments->flags[input] : NULL;
        /* A script may chain layers in one file. The input is read whole before it is replaced. */
        bool in_place = flag == FLAG_OUTPUT && input == FLAG_INPUT && !output->direct;
        if (!path || in_place || !mk_same_file(output->name, path)) continue;
        char what[64];
        snprintf(what, sizeof what, "the file that --%s reads", flag_name(input));
        return refuse(flag, output->name, what, error);
    }
    return MOEKIT_OK;
}

static bool locate(const struct arguments *arguments, enum flag flag,
                   struct mk_atomic_file *output) {
    const char *path = OUTPUT_FLAGS >> flag & 1 ? arguments->flags[flag] : NULL;
    return path && mk_atomic_file_locate(output, path, NULL) == MOEKIT_OK;
}

/* A device or a pipe takes one output after another, and loses neither. */
static bool collide(const struct mk_atomic_file *a, const struct mk_atomic_file *b) {
    return !a->direct && (!strcmp(a->path, b->path) || mk_same_file(a->name, b->name));
}

moekit_status refuse_overwrites(const struct command *command, const struct arguments *arguments,
                                moekit_error *error) {
    struct mk_atomic_file output;
    struct mk_atomic_file other;
    for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
        if (!locate(arguments, flag, &output)) continue;
        MK_TRY(spare_inputs(command, arguments, flag, &output, error));
        for (enum flag earlier = 0; earlier < flag; earlier++)
            if (locate(arguments, earlier, &other) && collide(&output, &other))
                return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                               "two outputs, --%s and --%s, would both go to %s",
                               flag_name(earlier), flag_name(flag), output.name);
    }
    return MOEKIT_OK;
}
