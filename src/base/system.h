/* What only Linux offers. */
#ifndef MK_BASE_SYSTEM_H
#define MK_BASE_SYSTEM_H

#include "base/file.h"
#include "base/memory.h"

/* Bytes that this process could take without swapping: the least that the machine and each of its
 * cgroups leave, with their file caches counted as free. `root` is "", but in tests. */
int64_t mk_free_memory(const char *root);

/* Maps exactly `bytes`, or moves what is mapped to that size, so that its pages need no second
 * fault. Only new pages are zero. After a failure nothing is mapped. */
moekit_status mk_pages_resize(struct mk_pages *pages, int64_t bytes, moekit_error *error);

enum { MK_BLOCK = 4096 };

/* For direct reads, and for free(); `bytes` is a multiple of MK_HUGE_PAGE. A huge page is one piece
 * to the disk's driver, where small ones are hundreds: that tripled a virtual disk's rate. */
void *mk_direct_buffer(int64_t bytes);

/* Reads past the page cache; all three arguments are multiples of MK_BLOCK. Returns how many bytes
 * came, which is none where the file system has no such reads. */
int64_t mk_file_read_direct(const struct mk_file *file, int64_t offset, int64_t bytes, void *out);

#endif
