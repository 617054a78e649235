/* A model is two files, and a rename moves one name. So a save looks at what is there, and picks a
 * way in which a single rename takes a reader from the old model, or none, to the new one. */
#include "checkpoint/paths.h"
#include "mlp/config.h"
#include "mlp/model.h"
#include "os/atomic_file.h"
#include <errno.h>
#include <stdlib.h>

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"

struct save {
    const moekit_mlp *mlp;
    const char *name;         /* as it was given */
    struct mk_path folder;    /* with links followed, if it exists */
    struct mk_file_info info; /* of the folder */
    json_object *config;
};

static moekit_status fail_saving(const struct save *save, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot save to %s: %s", save->name, strerror(errno));
}

static bool write_config(FILE *stream, const void *context) {
    const struct save *save = context;
    const char *text = json_object_to_json_string_ext(save->config, JSON_C_TO_STRING_PRETTY |
                                                                        JSON_C_TO_STRING_SPACED);
    return text && fprintf(stream, "%s\n", text) > 0 && mk_sync_stream(stream);
}

static void write_entry(FILE *stream, const struct mk_mlp_tensor *tensor) {
    const moekit_mlp_parameter *parameter = &tensor->parameter;
    fprintf(stream, ",\"%s\":{\"dtype\":\"F32\",\"shape\":[%" PRId64, parameter->name,
            parameter->rows);
    if (parameter->columns) fprintf(stream, ",%" PRId64, parameter->columns);
    fprintf(stream, "],\"data_offsets\":[%zu,%zu]}", (size_t)tensor->place * sizeof(float),
            (size_t)(tensor->place + parameter->count) * sizeof(float));
}

static bool write_weights(FILE *stream, const void *context) {
    const moekit_mlp *mlp = ((const struct save *)context)->mlp;
    int64_t length = 0;
    fwrite(&length, sizeof length, 1, stream);
    fputs("{\"__metadata__\":{\"format\":\"pt\"}", stream);
    for (int64_t i = 0; i < mk_mlp_tensor_count(&mlp->spec); i++) {
        struct mk_mlp_tensor tensor = mk_mlp_tensor(&mlp->spec, i);
        write_entry(stream, &tensor);
    }
    fprintf(stream, "}%*s", (int)(7 - ftello(stream) % 8), ""); /* aligns the data */
    length = ftello(stream) - (int64_t)sizeof length;
    size_t floats = mk_mlp_floats(&mlp->spec);
    return fwrite(mlp->values, sizeof(float), floats, stream) == floats &&
           fseeko(stream, 0, SEEK_SET) == 0 && fwrite(&length, sizeof length, 1, stream) == 1 &&
           mk_sync_stream(stream);
}

static moekit_status write_weights_in(const struct save *save, const char *folder,
                                      moekit_error *error) {
    struct mk_path path;
    MK_TRY(mk_path_format(&path, error, "%s/" WEIGHTS, folder));
    MK_TRY(mk_write_file(path.text, write_weights, save, error));
    mk_sync_folder(folder);
    return MOEKIT_OK;
}

/* For a folder with no weights. Their arrival makes it a model, so they go last. */
static moekit_status write_both_in(const struct save *save, const char *folder,
                                   moekit_error *error) {
    struct mk_path path;
    MK_TRY(mk_path_format(&path, error, "%s/" CONFIG, folder));
    MK_TRY(mk_write_file(path.text, write_config, save, error));
    mk_sync_folder(folder);
    moekit_status status = write_weights_in(save, folder, error);
    if (status != MOEKIT_OK) mk_remove_file(path.text);
    return status;
}

static bool is_ours(const char *name) {
    return !strcmp(name, CONFIG) || !strcmp(name, WEIGHTS) || mk_is_temporary_name(name);
}

/* Also removes what killed saves have left in the folder. */
static void remove_model(const char *folder) { // NOLINT(misc-no-recursion)
    struct mk_folder_entries entries;
    if (!mk_list_folder(folder, &entries)) return;
    for (int i = entries.count - 1; i >= 0; i--) { /* the weights go before their config */
        struct mk_path path;
        if (is_ours(entries.names[i]) &&
            mk_path_format(&path, NULL, "%s/%s", folder, entries.names[i]) == MOEKIT_OK &&
            !mk_remove_file(path.text) && mk_is_temporary_name(entries.names[i]) &&
            !mk_path_is_link(path.text))
            remove_model(path.text);
    }
    mk_folder_entries_free(&entries);
    mk_remove_folder(folder);
}

static moekit_status publish_folder(const struct save *save, const char *temporary, bool replacing,
                                    moekit_error *error) {
    const char *folder = save->folder.text;
    if (!replacing) return mk_rename(temporary, folder) ? MOEKIT_OK : fail_saving(save, error);
    if (mk_set_permissions(temporary, save->info.permissions) &&
        mk_exchange_paths(temporary, folder))
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_IO,
                   "cannot save to %s: it holds a model with another config, so the whole folder "
                   "must be swapped, which failed: %s",
                   save->name, strerror(errno));
}

/* Writes a folder beside the place, and renames it into the place or swaps the two. */
static moekit_status write_folder(const struct save *save, bool replacing, moekit_error *error) {
    struct mk_path temporary;
    if (!mk_make_temporary_folder(save->folder.text, temporary.text))
        return fail_saving(save, error);
    moekit_status status = write_both_in(save, temporary.text, error);
    if (status != MOEKIT_OK) mk_add_context(error, "cannot save to %s", save->name);
    else status = publish_folder(save, temporary.text, replacing, error);
    struct mk_path parent;
    mk_parent_folder(temporary.text, parent.text);
    if (status == MOEKIT_OK) mk_sync_folder(parent.text);
    remove_model(temporary.text); /* the old one, or the new one that failed */
    return status;
}

/* Swapping a folder must lose nothing but the old model. */
static moekit_status check_swappable(const struct save *save, moekit_error *error) {
    struct mk_folder_entries entries;
    if (!mk_list_folder(save->folder.text, &entries)) return fail_saving(save, error);
    moekit_status status = MOEKIT_OK;
    for (int i = 0; i < entries.count && status == MOEKIT_OK; i++)
        if (!is_ours(entries.names[i]))
            status = mk_fail(error, MOEKIT_ERR_ARGUMENT,
                             "cannot save to %s: it holds a model with another config, so the "
                             "whole folder must be swapped, and that would lose '%s'",
                             save->name, entries.names[i]);
    mk_folder_entries_free(&entries);
    if (status != MOEKIT_OK || !mk_same_file(".", save->folder.text)) return status;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "cannot save to %s: it holds a model with another config, so the whole folder "
                   "must be swapped, and it is the working folder",
                   save->name);
}

static moekit_status read_old_spec(const struct save *save, moekit_mlp_spec *spec,
                                   moekit_error *error) {
    struct mk_path path;
    json_object *config;
    MK_TRY(mk_path_format(&path, error, "%s/" CONFIG, save->folder.text));
    MK_TRY(mk_json_read_config(path.text, &config, error));
    moekit_status status = mk_mlp_config_read(config, spec, error);
    json_object_put(config);
    return status;
}

static bool same_spec(const moekit_mlp_spec *a, const moekit_mlp_spec *b) {
    return a->input == b->input && a->hidden == b->hidden && a->output == b->output &&
           a->hidden_layers == b->hidden_layers && a->experts == b->experts &&
           a->top_k == b->top_k && a->epsilon == b->epsilon && a->renormalize == b->renormalize;
}

static moekit_status write_over(const struct save *save, moekit_error *error) {
    const char *folder = save->folder.text;
    if (mk_folder_holds(folder, WEIGHTS ".index.json"))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "cannot save to %s: its " WEIGHTS ".index.json would hide the new weights",
                       save->name);
    bool has_weights = mk_folder_holds(folder, WEIGHTS);
    if (!has_weights && !mk_folder_holds(folder, CONFIG)) return write_both_in(save, folder, error);
    moekit_mlp_spec old;
    moekit_status status = read_old_spec(save, &old, error);
    if (status != MOEKIT_OK)
        mk_add_context(error,
                       "cannot save to %s, which holds something else than a model that "
                       "moekit could have saved",
                       save->name);
    MK_TRY(status);
    if (same_spec(&old, &save->mlp->spec)) return write_weights_in(save, folder, error);
    if (!has_weights) return write_both_in(save, folder, error);
    MK_TRY(check_swappable(save, error));
    return write_folder(save, true, error);
}

static moekit_status write_model(struct save *save, moekit_error *error) {
    if (mk_path_info(save->name, &save->info)) {
        errno = ENOTDIR;
        if (save->info.kind != MK_FOLDER || !mk_path_is_writable(save->name) ||
            !mk_resolve_path(save->name, save->folder.text))
            return fail_saving(save, error);
        return write_over(save, error);
    }
    if (errno != ENOENT || !*save->name) return fail_saving(save, error);
    MK_TRY(mk_path_format(&save->folder, error, "%s", save->name));
    return write_folder(save, false, error);
}

moekit_status moekit_mlp_save(const moekit_mlp *mlp, const char *folder, moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(folder, error);
    /* A run that has diverged must not replace its last good save. */
    moekit_status status = mk_mlp_check_finite(&mlp->spec, mlp->values, error);
    if (status != MOEKIT_OK) mk_add_context(error, "cannot save to %s", folder);
    MK_TRY(status);
    struct save save = {.mlp = mlp, .name = folder};
    status = mk_mlp_config_make(&mlp->spec, &save.config, error);
    if (status == MOEKIT_OK) status = write_model(&save, error);
    json_object_put(save.config);
    return status;
}
