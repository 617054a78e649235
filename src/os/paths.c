/* The part of os/paths.h that is the same on every system. */
#include "os/paths.h"

#include "os/primitives.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool mk_path_is_folder(const char *path) {
    struct mk_file_info info;
    return mk_path_info(path, &info) && info.kind == MK_FOLDER;
}

bool mk_same_file(const char *one, const char *other) {
    struct mk_file_info a;
    struct mk_file_info b;
    return mk_path_info(one, &a) && mk_path_info(other, &b) && mk_same_id(a.id, b.id);
}

static bool separates(char c) { return c && strchr(mk_separators, c); }

void mk_parent_folder(const char *path, char parent[MK_PATH_MAX]) {
    size_t root = mk_root_length(path);
    size_t end = strlen(path);
    while (end > root && separates(path[end - 1])) end--;
    while (end > root && !separates(path[end - 1])) end--;
    while (end > root && separates(path[end - 1])) end--;
    snprintf(parent, MK_PATH_MAX, "%.*s", end ? (int)end : 1, end ? path : ".");
}

const char *mk_base_name(const char *path) {
    const char *name = path + strlen(path);
    for (const char *root = path + mk_root_length(path); name > root && !separates(name[-1]);)
        name--;
    return name;
}

bool mk_stays_in_folder(const char *name) {
    if (!*name || mk_root_length(name)) return false;
    for (; *name; name += strspn(name, mk_separators)) {
        size_t length = strcspn(name, mk_separators);
        if (length == 2 && !strncmp(name, "..", 2)) return false;
        name += length;
    }
    return true;
}

static bool add_name(const char *name, void *context) {
    struct mk_folder_entries *entries = context;
    if (!strcmp(name, ".") || !strcmp(name, "..")) return true;
    int count = entries->count;
    if (!(count & (count + 1))) { /* the room doubles at 0, 1, 3, 7 and so on */
        char **names = realloc(entries->names, (2 * (size_t)count + 1) * sizeof *names);
        if (!names) return false;
        entries->names = names;
    }
    entries->names[count] = strdup(name);
    entries->count += entries->names[count] != NULL;
    return entries->count > count;
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bool mk_list_folder(const char *folder, struct mk_folder_entries *entries) {
    *entries = (struct mk_folder_entries){0};
    if (!mk_read_folder(folder, add_name, entries)) {
        int cause = errno;
        mk_folder_entries_free(entries);
        errno = cause;
        return false;
    }
    if (entries->count) qsort(entries->names, entries->count, sizeof *entries->names, by_name);
    return true;
}

void mk_folder_entries_free(struct mk_folder_entries *entries) {
    for (int i = 0; i < entries->count; i++) free(entries->names[i]);
    free(entries->names);
    *entries = (struct mk_folder_entries){0};
}
