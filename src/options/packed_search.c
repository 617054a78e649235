#include "options/packed_search.h"

#include "base/sized.h"
#include "checkpoint/paths.h"
#include "format/quantize.h"

void mk_model_home_of(const char *weights, struct mk_model_home *home) {
    char parent[MK_PATH_MAX];
    mk_parent_folder(weights, parent);
    if (!mk_resolve_path(parent, home->folder)) home->folder[0] = '\0';
    const char *name = mk_base_name(weights);
    struct mk_shard_name shard;
    struct mk_path first;
    if (mk_shard_name_parse(name, &shard) && mk_shard_sibling(&shard, 1, &first, NULL) == MOEKIT_OK)
        name = first.text;
    snprintf(home->source, sizeof home->source, "%.*s", (int)sizeof home->source - 1, name);
}

/* macOS leaves a hidden ._NAME beside each file that it copies to another file system. */
static bool has_packed_name(const char *name) {
    return name[0] != '.' && mk_has_suffix(name, MK_PACKED_SUFFIX);
}

bool mk_is_beside(const struct mk_model_home *home, const char *path) {
    char parent[MK_PATH_MAX];
    mk_parent_folder(path, parent);
    return has_packed_name(mk_base_name(path)) && mk_same_file(parent, home->folder);
}

static bool suits_codebooks(const moekit_options *options, moekit_codebooks held) {
    moekit_codebooks wanted = options->device ? MOEKIT_CODEBOOKS_EXPANDED : options->codebooks;
    return held == MOEKIT_CODEBOOKS_AUTO || wanted == MOEKIT_CODEBOOKS_AUTO || held == wanted;
}

moekit_status mk_follow_packed(moekit_options *options, const char *path, moekit_quantize quantize,
                               moekit_codebooks codebooks, moekit_error *error) {
    MK_TRY(mk_check_range("quantize", options->quantize, 0, MOEKIT_QUANTIZE_INT4, error));
    if (options->quantize && options->quantize != quantize)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: the packed file's quantize is %s, but %s is asked for", path,
                       mk_quantize_names[quantize], mk_quantize_names[options->quantize]);
    if (!suits_codebooks(options, codebooks))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: the packed file's codebooks are %s, but %s the other form", path,
                       mk_codebooks_names[codebooks],
                       options->device ? "a device needs" : "the options ask for");
    options->quantize = quantize;
    if (codebooks != MOEKIT_CODEBOOKS_AUTO) options->codebooks = codebooks;
    return MOEKIT_OK;
}

static moekit_status take(moekit_packed_info *info, const char *path,
                          const struct mk_packed_header *header, moekit_error *error) {
    if ((size_t)snprintf(info->path, sizeof info->path, "%s", path) >= sizeof info->path)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%.200s...: the path is too long", path);
    info->quantize = header->quantize;
    info->codebooks = header->codebooks;
    info->calibrated = header->calibrated;
    return MOEKIT_OK;
}

/* A file that cannot be read is refused, unless it shows that it is not the one. Passing over it
 * could change the results, since it may be calibrated. */
static moekit_status consider(const struct mk_model_home *home, const char *name,
                              const moekit_options *options, moekit_packed_info *info,
                              moekit_error *error) {
    struct mk_path path;
    MK_TRY(mk_path_format(&path, error, "%s/%s", home->folder, name));
    if (mk_path_is_folder(path.text)) return MOEKIT_OK;
    struct mk_packed_header header;
    moekit_error failure;
    moekit_status status = mk_packed_header_read(path.text, &header, &failure);
    bool wanted = strcmp(header.source, home->source) == 0 && header.quantize == options->quantize;
    if (status != MOEKIT_OK && (wanted || !header.source[0]))
        return mk_fail(error, status, "%s", failure.message);
    if (!wanted || !suits_codebooks(options, header.codebooks)) return MOEKIT_OK;
    if (!info->path[0]) return take(info, path.text, &header, error);
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "%s and %s are both packed files for this model: name one, or remove the other",
                   info->path, path.text);
}

moekit_status mk_find_packed(const struct mk_model_home *home, const moekit_options *options,
                             moekit_packed_info *info, moekit_error *error) {
    *info = moekit_default_packed_info();
    if (options->packed) {
        if (!options->packed[0]) return MOEKIT_OK;
        struct mk_packed_header header;
        MK_TRY(mk_packed_header_read(options->packed, &header, error));
        moekit_options followed = *options;
        MK_TRY(
            mk_follow_packed(&followed, options->packed, header.quantize, header.codebooks, error));
        return take(info, options->packed, &header, error);
    }
    struct mk_folder_entries entries;
    if (!home || !mk_list_folder(home->folder, &entries)) return MOEKIT_OK;
    moekit_status status = MOEKIT_OK;
    for (int i = 0; status == MOEKIT_OK && i < entries.count; i++)
        if (has_packed_name(entries.names[i]))
            status = consider(home, entries.names[i], options, info, error);
    mk_folder_entries_free(&entries);
    return status;
}

moekit_status mk_report_packed(const struct mk_model_home *home, const moekit_options *options,
                               moekit_packed_info *info, moekit_error *error) {
    MK_REQUIRE(info, error);
    moekit_options given = moekit_default_options();
    if (options) MK_TRY(mk_sized_read(&given, sizeof given, options, "options", error));
    moekit_packed_info found;
    MK_TRY(mk_find_packed(home, &given, &found, error));
    MK_SIZED_FILL(moekit_packed_info, info, &found);
    return MOEKIT_OK;
}

moekit_status moekit_find_packed(const char *weights, const moekit_options *options,
                                 moekit_packed_info *info, moekit_error *error) {
    struct mk_model_home home;
    if (weights) mk_model_home_of(weights, &home);
    return mk_report_packed(weights ? &home : NULL, options, info, error);
}
