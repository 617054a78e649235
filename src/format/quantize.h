/* Quantising at load: round to nearest, with no calibration data. */
#ifndef MK_FORMAT_QUANTIZE_H
#define MK_FORMAT_QUANTIZE_H

#include "format/layout.h"
#include <moekit/base.h>

/* Returns the layout that weights are quantised to, or NULL if `stored` is narrow enough
 * already. */
const struct mk_layout *mk_quantized_layout(const struct mk_layout *stored, moekit_quantize to);

/* `weights` must be padded with zeros to a multiple of MK_SUPERBLOCK. A group that has a NaN or an
 * infinity gets a scale that is not finite. */
void mk_quantize_row(const struct mk_layout *layout, const float *weights, int64_t columns,
                     const struct mk_row *out);

#endif
