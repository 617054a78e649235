/* A source is a matrix as it is stored, in the caller's memory or in files. */
#ifndef MK_STORE_SOURCE_H
#define MK_STORE_SOURCE_H

#include "format/matrix.h"
#include "format/packed.h"
#include "format/zero_points.h"
#include "store/flat_scales.h"

enum { MK_PROJECTIONS = 3 }; /* the matrices of an expert */

/* A part in a file has its format and strides in `matrix`, and a NULL `data`. How many bytes it
 * spans follows from the shape and the strides. A zeroed source is an absent matrix. */
struct mk_source {
    moekit_matrix matrix;
    struct mk_place places[MK_PART_COUNT];
    enum mk_symmetry symmetry; /* only for a matrix with zero points */
    bool indexed;              /* a codebook type is packed as indices; other types ignore it */
    struct mk_flat_scales flat_scales; /* if it has these, they stand for its part MK_SCALES */
    /* If `rescaled`, this multiplies every weight, as the matrix's factor does. It is for a number
     * that belongs to the model's formula, where the factor may be taken by the format. */
    bool rescaled;
    float multiplier;
    const struct mk_importance *importance; /* for mk_quantize_row(); only the packer sets it */
    struct mk_prepacked *prepacked;         /* if a packed file holds its packed form */
};

static inline bool mk_source_exists(const struct mk_source *source) {
    return source->matrix.rows > 0;
}

mk_parts mk_source_parts(const struct mk_source *source);

/* Copies a caller's matrix, and checks it with mk_matrix_complete(). */
moekit_status mk_source_from_matrix(struct mk_source *source, const moekit_matrix *matrix,
                                    moekit_error *error);

/* mk_matrix_complete() for a source that must exist and have this shape. */
moekit_status mk_source_complete(struct mk_source *source, int64_t rows, int64_t columns,
                                 bool indices, moekit_error *error);

/* The functions below need a matrix that has been through mk_matrix_complete(). */

/* Returns the stored size of all its parts. */
int64_t mk_source_bytes(const struct mk_source *source);

/* Says whether the rows of two matrices alternate in a file, as those of a fused gate and up
 * can. */
bool mk_sources_interleave(const struct mk_source *a, const struct mk_source *b);

/* Returns the offset in the file at which its weights end. */
int64_t mk_source_end(const struct mk_source *source);

/* Says what packing will need, as far as that is known before anything is read. */
struct mk_pack_request mk_source_request(const struct mk_source *source, moekit_quantize quantize);

/* Lays out the packed form without allocating it, and returns its size. `plan` may be NULL. */
int64_t mk_source_plan(const struct mk_source *source, moekit_quantize quantize,
                       struct mk_packed *plan);

#endif
