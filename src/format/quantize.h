/* Quantising at load: round to nearest, with no calibration data. */
#ifndef MK_FORMAT_QUANTIZE_H
#define MK_FORMAT_QUANTIZE_H

#include "format/layout.h"
#include <moekit/base.h>

/* The layout that weights stored as `stored` take, or NULL if they are narrow enough already. */
const struct mk_layout *mk_quantized_layout(const struct mk_layout *stored, moekit_quantize to);

/* `weights` has zeros after its end, up to a multiple of MK_SUPERBLOCK. A group with a weight that
 * is not finite gets a scale that is not. */
void mk_quantize_row(const struct mk_layout *layout, const float *weights, int64_t columns,
                     const struct mk_row *out);

#endif
