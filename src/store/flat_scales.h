/* The scales of bitsandbytes. Their groups run through the flattened tensor, from row to row, and
 * may be quantised themselves: scale = map[byte] * its own group's scale + offset. */
#ifndef MK_STORE_FLAT_SCALES_H
#define MK_STORE_FLAT_SCALES_H

#include "os/file.h"
#include <moekit/matrix.h>

struct mk_place {
    const struct mk_file *file; /* NULL if the part is in memory, or absent */
    int64_t offset;             /* of the part's first element */
};

enum { MK_SCALE_MAP_ENTRIES = 256 };

/* It is zeroed for any other matrix. */
struct mk_flat_scales {
    int64_t group;                      /* 4-bit weights that share a scale */
    int64_t origin;                     /* the offset of the tensor's first weight in its file */
    struct mk_place scales;             /* f32, or bytes if they are quantised */
    int64_t nested_group;               /* scales that share a scale; 0 if they are not quantised */
    struct mk_place nested_scales, map; /* f32 */
    float offset;
};

/* Writes the scales of a matrix whose weights start at `start` in their file, one for each group of
 * each row. A matrix's groups must divide the flat ones. */
moekit_status mk_read_flat_scales(const struct mk_flat_scales *flat, const moekit_matrix *matrix,
                                  int64_t start, float *scales, moekit_error *error);

#endif
