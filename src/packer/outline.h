/* The outline of a packed file: its header, and where each layer goes. store/packed_file.h has the
 * format. It follows from the model's headers alone, so it is written first. */
#ifndef MK_PACKER_OUTLINE_H
#define MK_PACKER_OUTLINE_H

#include "store/packed_file.h"

struct mk_layer_outline {
    int64_t experts, bytes; /* 0 for a dense layer */
    int64_t records, start; /* the offsets of its two tensors */
};

struct mk_outline {
    /* The caller fills these, and each layer's `experts` and `bytes`. */
    struct mk_packed_header header; /* but for its checksum */
    int64_t layer_count;
    struct mk_layer_outline *layers;

    uint8_t *start; /* the file's bytes up to the first record; the caller frees them */
    int64_t start_bytes, bytes;
};

moekit_status mk_outline_complete(struct mk_outline *outline, moekit_error *error);

#endif
