/* Public structs begin with their size, so that a caller may be older or newer than the library. */
#ifndef MK_BASE_SIZED_H
#define MK_BASE_SIZED_H

#include "base/error.h"

/* Copies a caller's struct into the library's own, of `size` bytes. Fields that the caller lacks
 * become zero; fields that the library lacks must be zero. */
moekit_status mk_sized_read(void *ours, size_t size, const void *theirs, const char *name,
                            moekit_error *error);

/* Fills as much of a caller's struct as both sides know. */
void mk_sized_write(void *theirs, const void *ours, size_t size);

#endif
