/* Copies a matrix back out as floats. The caller's memory may be gone by now, so a packed matrix is
 * read from its packed form, which must be loaded. */
#ifndef MK_MATMUL_UNPACK_H
#define MK_MATMUL_UNPACK_H

#include "options/settings.h"
#include "store/store.h"

/* Writes values[rows, columns], with the factor applied. */
moekit_status mk_unpack_weights(const struct mk_settings *settings,
                                const struct mk_weights *weights, float *values,
                                moekit_error *error);

static inline bool mk_has_bias(const struct mk_weights *weights) {
    return mk_has_part(mk_source_parts(&weights->source), MK_BIAS);
}

/* Writes bias[rows], which is zeros for a matrix that has none. */
moekit_status mk_unpack_bias(const struct mk_settings *settings, const struct mk_weights *weights,
                             float *bias, moekit_error *error);

#endif
