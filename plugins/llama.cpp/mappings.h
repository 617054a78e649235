/* The process's read-only shared mappings of files. */
#ifndef MAPPINGS_H
#define MAPPINGS_H

#include <stdbool.h>
#include <stddef.h>

/* Whether both addresses are the same byte of one file. */
bool mappings_alias(const void *first, const void *second);

/* Whether the file that is mapped at `start` has a second mapping. */
bool mappings_has_other(const void *start);

/* Undoes any advice of random reads, in every mapping of the file behind an address. */
void mappings_expect_runs(const void *address);

/* Unlocks and drops the whole pages of a mapped range, in every mapping of that part of its file.
 * Memory of any other kind is left alone. */
void mappings_drop(const void *data, size_t bytes);

#endif
