/* Names in the file system. Paths are UTF-8 on every system. A function that returns false has set
 * errno. */
#ifndef MK_OS_PATHS_H
#define MK_OS_PATHS_H

#include <stdbool.h>
#include <stdint.h>

enum { MK_PATH_MAX = 4096 }; /* bytes; Windows' own PATH_MAX is less than its paths can be */

/* Tells a file from every other that exists at the same time. */
struct mk_file_id {
    uint64_t device, number;
};

static inline bool mk_same_id(struct mk_file_id a, struct mk_file_id b) {
    return a.device == b.device && a.number == b.number;
}

struct mk_file_info {
    enum { MK_REGULAR_FILE, MK_FOLDER, MK_SPECIAL_FILE /* a device or a pipe */ } kind;
    int64_t bytes;
    /* When its bytes were last written, and when anything about it last changed, in nanoseconds
     * since 1970. Programs can set the first, but not the second. */
    int64_t modified, changed;
    struct mk_file_id id;
    unsigned permissions; /* for mk_set_permissions(); 0 where the system has no such bits */
};

/* Follows links. */
bool mk_path_info(const char *path, struct mk_file_info *info);

/* A dangling link exists too. */
bool mk_path_exists(const char *path);

bool mk_path_is_folder(const char *path);
bool mk_path_is_link(const char *path);
bool mk_path_is_writable(const char *path);

/* False if either does not exist. */
bool mk_same_file(const char *one, const char *other);

/* Gives the absolute path of something that exists, with links followed and '/' between names. */
bool mk_resolve_path(const char *path, char resolved[MK_PATH_MAX]);

/* Returns what follows the last separator. On Windows, '\\' and a drive's colon separate too. */
const char *mk_base_name(const char *path);

/* As dirname(): "." for a bare name. */
void mk_parent_folder(const char *path, char parent[MK_PATH_MAX]);

/* Whether a name that is appended to a folder's path leads to something within that folder. */
bool mk_stays_in_folder(const char *name);

/* A folder's entries in strcmp() order, without "." and "..". */
struct mk_folder_entries {
    char **names;
    int count;
};

/* After a failure there is nothing to free. */
bool mk_list_folder(const char *folder, struct mk_folder_entries *entries);
void mk_folder_entries_free(struct mk_folder_entries *entries);

bool mk_make_folder(const char *path);
bool mk_remove_folder(const char *path); /* an empty one, and not through a link */

/* Safe in a signal handler. */
bool mk_remove_file(const char *path);

/* Replaces a file at `to` in one step. Whoever has that file open goes on reading the old one. */
bool mk_rename(const char *from, const char *to);

/* Swaps two paths. That is one step on Linux and macOS, which fail if the file system cannot do it.
 * On Windows `other` is missing for a moment. */
bool mk_exchange_paths(const char *one, const char *other);

bool mk_set_permissions(const char *path, unsigned permissions);

/* Puts a folder's names on the disk. It is at best effort, since some file systems cannot. */
void mk_sync_folder(const char *folder);

/* Gives the folder for temporary files, such as $TMPDIR. */
void mk_temporary_folder(char folder[MK_PATH_MAX]);

/* Returns the bytes that this user may still write to the file system of `folder`, or INT64_MAX if
 * that is unknown. */
int64_t mk_disk_space_left(const char *folder);

#endif
