/* File names. Links are never resolved, because in a Hugging Face cache a checkpoint's other files
 * are beside the link and not beside its target. */
#ifndef MK_CHECKPOINT_PATHS_H
#define MK_CHECKPOINT_PATHS_H

#include "base/error.h"
#include "os/paths.h"

struct mk_path {
    char text[MK_PATH_MAX];
};

MK_PRINTF(3)
moekit_status mk_path_format(struct mk_path *path, moekit_error *error, const char *format, ...);

/* A dangling link counts, so that opening it reports the file as missing. */
bool mk_folder_holds(const char *folder, const char *name);

/* Ignores case. */
bool mk_has_suffix(const char *name, const char *suffix);

/* A name such as model-00002-of-00005.gguf. */
struct mk_shard_name {
    const char *name;
    int stem_bytes; /* before the first dash of the numbering */
    int number, count;
};

bool mk_shard_name_parse(const char *name, struct mk_shard_name *shard);

/* Gives the same name with another number. */
moekit_status mk_shard_sibling(const struct mk_shard_name *shard, int number, struct mk_path *path,
                               moekit_error *error);

#endif
