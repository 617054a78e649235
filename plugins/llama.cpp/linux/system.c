#include "../system.h"

#include "../posix/magic.h"
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* The linker marks the plug-in as one that is never unloaded. */
void system_at_exit(void (*function)(void)) { atexit(function); }

void system_visit_open_files(const char magic[4], open_file_visitor *visit, void *context) {
    struct mk_folder_entries descriptors;
    if (!mk_list_folder("/proc/self/fd", &descriptors)) return;
    for (int i = 0; i < descriptors.count; i++) {
        if (!has_magic((int)strtol(descriptors.names[i], NULL, 10), magic)) continue;
        char link[32], path[MK_PATH_MAX] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%s", descriptors.names[i]);
        if (readlink(link, path, sizeof path - 1) > 0) visit(link, path, context);
    }
    mk_folder_entries_free(&descriptors);
}

bool system_find_view(bool (*visit)(const struct view *view, void *context), void *context) {
    FILE *list = fopen("/proc/self/maps", "re");
    if (!list) return false;
    void *start, *end;
    char access[5];
    uint64_t offset, major, minor, inode;
    bool found = false;
    while (!found &&
           fscanf(list, "%p-%p %4s %" SCNx64 " %" SCNx64 ":%" SCNx64 " %" SCNu64 "%*[^\n]", &start,
                  &end, access, &offset, &major, &minor, &inode) == 7) {
        struct view view = {start, (uintptr_t)end - (uintptr_t)start, offset,
                            .file = {major << 32 | minor, inode}};
        found = inode && strcmp(access, "r--s") == 0 && visit(&view, context);
    }
    fclose(list);
    return found;
}
