#include "store/checksum.h"

#include "base/numbers.h"

#define XXH_INLINE_ALL /* so that there is no library to link */
#include <xxhash.h>

enum { PIECE_BYTES = 64 << 10 };

uint64_t mk_checksum(const void *data, int64_t bytes, uint64_t seed) {
    return XXH3_64bits_withSeed(data, (size_t)bytes, seed);
}

uint64_t mk_checksum_pieces(const uint8_t *data, int64_t bytes, uint64_t seed) {
    for (int64_t at = 0; at < bytes; at += PIECE_BYTES)
        seed = mk_checksum(data + at, mk_min(PIECE_BYTES, bytes - at), seed);
    return seed;
}

moekit_status mk_checksum_range(struct mk_file_window *window, const struct mk_file *file,
                                int64_t offset, int64_t bytes, uint64_t *checksum,
                                moekit_error *error) {
    for (int64_t end = offset + bytes; offset < end; offset += PIECE_BYTES) {
        int64_t count = mk_min(PIECE_BYTES, end - offset);
        const uint8_t *piece = NULL;
        MK_TRY(mk_file_window_view(window, file, offset, count, end, &piece, error));
        *checksum = mk_checksum(piece, count, *checksum);
    }
    return MOEKIT_OK;
}
