#ifndef MK_CACHE_SHAPE_H
#define MK_CACHE_SHAPE_H

#include <stdint.h>

/* What profiles and traces record about a layer. Expert number `experts` is the shared one. */
struct mk_layer_shape {
    int64_t index, experts;
    int64_t bytes[2];      /* of the largest routed expert's buffer, and of the shared one's or 0 */
    int64_t file_bytes[2]; /* the same two, as the checkpoint stores them */
};

#endif
