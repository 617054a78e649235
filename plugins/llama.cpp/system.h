/* What a plug-in needs from the operating system beyond src/os, mostly to look into its host. The
 * folders beside this file provide it, one for each system. */
#ifndef SYSTEM_H
#define SYSTEM_H

#include "os/paths.h"
#include <stddef.h>

/* Finds a function as the library that holds the address `caller` sees it, or returns NULL. A host
 * that uses ctypes opens ggml locally, where the rest of the process cannot see it. */
void *system_find_function(const void *caller, const char *name);

/* As getenv(), in UTF-8. The value lasts as long as the process. */
const char *system_variable(const char *name);

/* As atexit(), for a plug-in. */
void system_at_exit(void (*function)(void));

/* Calls `visit` for each file that the process has open and that begins with these four bytes.
 * `way` opens the file, perhaps even after it has lost the name `path`. */
typedef void open_file_visitor(const char *way, const char *path, void *context);
void system_visit_open_files(const char magic[4], open_file_visitor *visit, void *context);

/* A read-only, shared mapping of a file. Its id can be compared only with those of other views. */
struct view {
    uint8_t *start;
    uint64_t bytes, offset;
    struct mk_file_id file;
};

/* Calls `visit` for each of the process's views, until it returns true. Returns whether it did. */
bool system_find_view(bool (*visit)(const struct view *view, void *context), void *context);

/* Undoes any advice that a view will be read at random. */
void system_expect_runs(const struct view *view);

size_t system_page_bytes(void);

/* Unlocks whole pages and takes them out of the process. Those of a view return if they are read.
 */
void system_drop_pages(void *first, size_t bytes);

/* Returns zeroed pages, or NULL. A part of them must be committed before it is used, because
 * Windows would otherwise have to find room for all of them in its memory and its page file. */
void *system_reserve(size_t bytes);
bool system_commit(void *data, size_t bytes);
void system_release(void *data, size_t bytes);

#endif
