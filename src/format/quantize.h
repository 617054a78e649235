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

/* What calibration found out about each column's inputs. The error e of a row then changes its
 * output by about the sum of variance * e^2, plus the square of the sum of mean * e. Only ratios
 * matter. The arrays are padded with zeros to a multiple of MK_SUPERBLOCK. */
struct mk_importance {
    float *variances;     /* or mean squares, if the means are not known */
    float *means, *gains; /* both NULL if they are not; mk_importance_complete() fills the gains */
};

void mk_importance_complete(const struct mk_importance *importance, int64_t columns);

/* `weights` must be padded with zeros to a multiple of MK_SUPERBLOCK. A group that has a NaN or an
 * infinity gets a scale that is not finite.
 *
 * With an `importance`, which may be NULL, int4 searches for the scales, minimums and codes that
 * change the outputs least. */
void mk_quantize_row(const struct mk_layout *layout, const float *weights,
                     const struct mk_importance *importance, int64_t columns,
                     const struct mk_row *out);

#endif
