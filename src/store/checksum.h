#ifndef MK_STORE_CHECKSUM_H
#define MK_STORE_CHECKSUM_H

#include "os/file_window.h"

/* XXH3 with 64 bits. To cover several pieces, give each one's result to the next as its seed. */
uint64_t mk_checksum(const void *data, int64_t bytes, uint64_t seed);

/* Covers a long range, as a chain of pieces of 64 KiB whose first seed is `*checksum`. */
moekit_status mk_checksum_range(struct mk_file_window *window, const struct mk_file *file,
                                int64_t offset, int64_t bytes, uint64_t *checksum,
                                moekit_error *error);

/* The same chain over memory. */
uint64_t mk_checksum_pieces(const uint8_t *data, int64_t bytes, uint64_t seed);

#endif
