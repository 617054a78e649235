/* Quantising a row: to the nearest code, or for int4 with the help of calibration data. */
#ifndef MK_FORMAT_QUANTIZE_H
#define MK_FORMAT_QUANTIZE_H

#include "format/layout.h"
#include <moekit/base.h>

/* The options that change a packed matrix, indexed by their enums and ending with NULL. Packed
 * files store these words. */
extern const char *const mk_quantize_names[], *const mk_codebooks_names[];

/* Returns the layout that weights are quantised to, or NULL if `stored` is narrow enough
 * already. */
const struct mk_layout *mk_quantized_layout(const struct mk_layout *stored, moekit_quantize to);

/* `weights` must be padded with zeros to a multiple of MK_SUPERBLOCK. A group that has a NaN or an
 * infinity gets a scale that is not finite.
 *
 * `importance` is NULL, or padded likewise. It gives each column's mean squared input, at any
 * scale. int4 then searches for the scales and minimums that change the outputs least. */
void mk_quantize_row(const struct mk_layout *layout, const float *weights, const float *importance,
                     int64_t columns, const struct mk_row *out);

#endif
