/* What each system provides for the shared files of this folder, and for nobody else. */
#ifndef MK_OS_PRIMITIVES_H
#define MK_OS_PRIMITIVES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The characters that separate the names in a path. */
extern const char mk_separators[];

/* Returns the length of a path's root, such as "/" or "C:\", or 0 for a relative path. */
size_t mk_root_length(const char *path);

/* Calls `visit` with each name in a folder, and stops if that returns false. */
bool mk_read_folder(const char *folder, bool (*visit)(const char *name, void *context),
                    void *context);

/* Maps zeroed memory, or returns NULL. `alignment` is 0 for a page's, or a multiple of a page that
 * `bytes` is a multiple of too. */
void *mk_map_memory(int64_t bytes, int64_t alignment);

/* Takes a whole mapping, since Windows cannot unmap a part. */
void mk_unmap_memory(void *data, int64_t bytes);

/* Gives whole pages back to the system. They stay usable, and their contents are lost. */
void mk_discard_memory(void *data, int64_t bytes);

int64_t mk_page_bytes(void);

/* The system may ignore this. */
void mk_prefer_huge_pages(void *data, int64_t bytes);

#endif
