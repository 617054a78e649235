#include "checkpoint/folder.h"

#include "base/numbers.h"
#include "checkpoint/adapter.h"
#include "checkpoint/paths.h"
#include "checkpoint/safetensors.h"
#include <errno.h>
#include <stdlib.h>

#define CONFIG "config.json"
#define INDEX "model.safetensors.index.json"
#define SINGLE_FILE "model.safetensors"

struct listing {
    const char *folder;
    json_object *shards; /* file names as keys, which makes an ordered set */
    const char *notice;
};

static moekit_status start_over(struct listing *listing, moekit_error *error) {
    json_object_put(listing->shards);
    *listing = (struct listing){.folder = listing->folder, .shards = json_object_new_object()};
    return listing->shards ? MOEKIT_OK : mk_fail_memory(error, "a list of shards");
}

static moekit_status list_shard(struct listing *listing, const char *name, moekit_error *error) {
    if (mk_json_member(listing->shards, name)) return MOEKIT_OK;
    if (json_object_object_length(listing->shards) == MK_MAX_SHARDS)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: more shards than the limit of %d",
                       listing->folder, MK_MAX_SHARDS);
    return mk_json_set(listing->shards, name, json_object_new_boolean(true), error);
}

static moekit_status visit_weight(struct mk_json *json, const char *tensor, void *listing,
                                  moekit_error *error) {
    json_object *value;
    MK_TRY(mk_json_value(json, &value, error));
    const char *name = mk_json_string(value);
    moekit_status status;
    if (name && mk_stays_in_folder(name)) status = list_shard(listing, name, error);
    else
        status = mk_fail(error, MOEKIT_ERR_FORMAT,
                         "%s: weight_map puts tensor '%.255s' in '%.255s', which is not the name "
                         "of a file inside the checkpoint's folder",
                         json->path, tensor, name ? name : "");
    json_object_put(value);
    return status;
}

static moekit_status visit_index(struct mk_json *json, const char *key, void *listing,
                                 moekit_error *error) {
    if (strcmp(key, "weight_map") == 0) return mk_json_members(json, visit_weight, listing, error);
    json_object *value;
    MK_TRY(mk_json_value(json, &value, error));
    json_object_put(value);
    return MOEKIT_OK;
}

static moekit_status list_index(struct listing *listing, const char *name, moekit_error *error) {
    struct mk_path path;
    struct mk_file file;
    struct mk_json json;
    MK_TRY(mk_path_format(&path, error, "%s%s", listing->folder, name));
    MK_TRY(mk_file_open(&file, path.text, error));
    moekit_status status = mk_json_open_file(&json, &file, MK_MAX_HEADER_BYTES, error);
    if (status == MOEKIT_OK) status = mk_json_document(&json, visit_index, listing, error);
    mk_json_close(&json);
    mk_file_close(&file);
    if (status != MOEKIT_OK || json_object_object_length(listing->shards) > 0) return status;
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: the index has no weight_map, or an empty one",
                   path.text);
}

/* A numbered name says how many files there should be, which reveals missing ones. Some writers
 * count from 0, and then the last number may or may not be the count. */
static moekit_status list_with_siblings(struct listing *listing, const char *name,
                                        moekit_error *error) {
    if (mk_json_member(listing->shards, name)) return MOEKIT_OK;
    MK_TRY(list_shard(listing, name, error));
    struct mk_shard_name shard;
    if (!mk_shard_name_parse(name, &shard)) return MOEKIT_OK;
    for (int number = 1; number < shard.count + (shard.number > 0); number++) {
        struct mk_path sibling;
        MK_TRY(mk_shard_sibling(&shard, number, &sibling, error));
        MK_TRY(list_shard(listing, sibling.text, error));
    }
    return MOEKIT_OK;
}

/* macOS leaves a ._NAME beside each file that it copies to another file system. */
static bool is_visible(const char *name) { return name[0] != '.'; }

static moekit_status fail_no_weights(const char *folder, struct mk_folder_entries entries,
                                     moekit_error *error) {
    static const char PICKLE[] = "is a PyTorch pickle, which must be converted first";
    static const struct {
        const char *suffix, *advice;
    } lookalikes[] = {
        {".gguf", "can be opened by its own path"},
        {"snapshots", "holds the checkpoints of a Hugging Face cache: name a folder in it"},
        {MK_ADAPTER_CONFIG, "belongs to an adapter, which must be merged into its model first"},
        {".bin", PICKLE},
        {".pt", PICKLE},
        {".pth", PICKLE},
    };
    for (int64_t kind = 0; kind < MK_COUNT(lookalikes); kind++)
        for (int i = 0; i < entries.count; i++)
            if (is_visible(entries.names[i]) &&
                mk_has_suffix(entries.names[i], lookalikes[kind].suffix))
                return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                               "%s: the folder has no safetensors file of a model; '%s' %s", folder,
                               entries.names[i], lookalikes[kind].advice);
    return mk_fail(error, MOEKIT_ERR_IO, "%s: the folder has no safetensors file", folder);
}

/* Sorts shorter names first, so that file 2 comes before file 10. */
static int by_number(const void *first, const void *second) {
    const char *one = *(char *const *)first;
    const char *other = *(char *const *)second;
    int longer = (int)strlen(one) - (int)strlen(other);
    return longer ? longer : strcmp(one, other);
}

/* Lists the safetensors files whose names begin with `start`. */
static moekit_status list_all(struct listing *listing, const char *start, moekit_error *error) {
    struct mk_folder_entries entries;
    if (!mk_list_folder(listing->folder, &entries))
        return mk_fail(error, MOEKIT_ERR_IO, "%s: %s", listing->folder, strerror(errno));
    if (entries.count) qsort(entries.names, entries.count, sizeof *entries.names, by_number);
    moekit_status status = MOEKIT_OK;
    for (int i = 0; i < entries.count && status == MOEKIT_OK; i++) {
        const char *name = entries.names[i];
        if (is_visible(name) && mk_has_suffix(name, ".safetensors") &&
            strncmp(name, start, strlen(start)) == 0 && strcmp(name, MK_ADAPTER_WEIGHTS) != 0)
            status = list_with_siblings(listing, name, error);
    }
    if (status == MOEKIT_OK && json_object_object_length(listing->shards) == 0)
        status = fail_no_weights(listing->folder, entries, error);
    mk_folder_entries_free(&entries);
    return status;
}

static int count_present(const struct listing *listing) {
    int count = 0;
    json_object_iter shard;
    json_object_object_foreachC(listing->shards, shard) {
        count += mk_folder_holds(listing->folder, shard.key);
    }
    return count;
}

/* Converters copy their source's index over their own. If there are no other shards, the listing
 * stays, so that its first file is reported as missing. */
static moekit_status replace_stale_index(struct listing *listing, moekit_error *error) {
    struct listing found = {.folder = listing->folder};
    MK_TRY(start_over(&found, error));
    if (list_all(&found, "model", NULL) != MOEKIT_OK) {
        json_object_put(found.shards);
        return MOEKIT_OK;
    }
    json_object_put(listing->shards);
    *listing = found;
    listing->notice = "reading model*.safetensors, since no shard that " INDEX " lists exists";
    return MOEKIT_OK;
}

/* The single file comes before the shards, as in transformers, unless the user named one of those.
 * If only some shards are there, the download is unfinished, and opening them says so. */
static moekit_status list_by_index(struct listing *listing, const char *chosen,
                                   moekit_error *error) {
    MK_TRY(list_index(listing, INDEX, error));
    if (mk_json_member(listing->shards, SINGLE_FILE)) return MOEKIT_OK;
    int present = count_present(listing);
    bool complete = present == json_object_object_length(listing->shards);
    bool wants_shards = strcmp(chosen, INDEX) == 0 || mk_json_member(listing->shards, chosen);
    if (present > 0 && (!complete || wants_shards)) return MOEKIT_OK;
    if (!mk_folder_holds(listing->folder, SINGLE_FILE))
        return present > 0 ? MOEKIT_OK : replace_stale_index(listing, error);
    MK_TRY(start_over(listing, error));
    if (strcmp(chosen, SINGLE_FILE) != 0)
        listing->notice = "reading " SINGLE_FILE
                          ", as transformers does, and not the shards that " INDEX " lists";
    return list_shard(listing, SINGLE_FILE, error);
}

static moekit_status list_default(struct listing *listing, const char *chosen,
                                  moekit_error *error) {
    if (mk_folder_holds(listing->folder, INDEX)) return list_by_index(listing, chosen, error);
    if (mk_folder_holds(listing->folder, SINGLE_FILE))
        return list_shard(listing, SINGLE_FILE, error);
    return list_all(listing, "", error);
}

static moekit_status list_shards(struct listing *listing, const char *chosen, moekit_error *error) {
    if (mk_has_suffix(chosen, ".json") && strcmp(chosen, INDEX) != 0)
        return list_index(listing, chosen, error);
    MK_TRY(strcmp(chosen, INDEX) == 0 ? list_by_index(listing, chosen, error)
                                      : list_default(listing, chosen, error));
    if (!mk_has_suffix(chosen, ".safetensors") || mk_json_member(listing->shards, chosen))
        return MOEKIT_OK;
    /* The user named a file that is not among the folder's own weights. */
    MK_TRY(start_over(listing, error));
    return list_with_siblings(listing, chosen, error);
}

static moekit_status read_config(struct mk_checkpoint *checkpoint, const char *folder,
                                 moekit_error *error) {
    struct mk_path path;
    MK_TRY(mk_path_format(&path, error, "%s" CONFIG, folder));
    return mk_json_read_config(path.text, &checkpoint->keys, error);
}

/* A config may name its weights. That holds unless the user named some. */
static moekit_status apply_configs_choice(const json_object *config, const char *folder,
                                          const char **chosen, moekit_error *error) {
    if (**chosen && strcmp(*chosen, CONFIG) != 0) return MOEKIT_OK;
    json_object *value = mk_json_member(config, "transformers_weights");
    *chosen = value ? mk_json_string(value) : "";
    if (!value ||
        (*chosen && mk_stays_in_folder(*chosen) &&
         (mk_has_suffix(*chosen, ".safetensors") || mk_has_suffix(*chosen, ".index.json"))))
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s" CONFIG ": key 'transformers_weights' must name a safetensors file or an "
                   "index inside the checkpoint's folder",
                   folder);
}

static moekit_status open_listed(struct mk_checkpoint *checkpoint, const struct listing *listing,
                                 moekit_error *error) {
    if (!checkpoint->keys) MK_TRY(read_config(checkpoint, listing->folder, error));
    checkpoint->notice = listing->notice;
    struct mk_path path;
    json_object_iter shard;
    json_object_object_foreachC(listing->shards, shard) {
        MK_TRY(mk_path_format(&path, error, "%s%s", listing->folder, shard.key));
        MK_TRY(mk_safetensors_add(checkpoint, path.text, error));
    }
    return mk_adapter_open(checkpoint, listing->folder, error);
}

moekit_status mk_folder_open(struct mk_checkpoint *checkpoint, const char *folder,
                             const char *chosen, moekit_error *error) {
    /* A missing config is reported later, since what the folder holds instead says more. */
    if (mk_folder_holds(folder, CONFIG)) MK_TRY(read_config(checkpoint, folder, error));
    MK_TRY(apply_configs_choice(checkpoint->keys, folder, &chosen, error));
    struct listing listing = {.folder = folder};
    MK_TRY(start_over(&listing, error));
    moekit_status status = list_shards(&listing, chosen, error);
    if (status == MOEKIT_OK) status = open_listed(checkpoint, &listing, error);
    json_object_put(listing.shards);
    return status;
}
