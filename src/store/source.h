/* A matrix whose bytes lie in memory or in files. */
#ifndef MK_STORE_SOURCE_H
#define MK_STORE_SOURCE_H

#include "base/file.h"
#include "format/matrix.h"

struct mk_place {
    const struct mk_file *file; /* NULL if the part is in memory, or absent */
    int64_t offset;             /* of the grid's first element */
};

/* A part in a file has its format and strides in `matrix`, and a NULL `data`. How many bytes it
 * spans follows from the shape and the strides. A zeroed source is an absent matrix. */
struct mk_source {
    moekit_matrix matrix;
    struct mk_place places[MK_PART_COUNT];
};

static inline bool mk_source_exists(const struct mk_source *source) {
    return source->matrix.rows > 0;
}

#endif
