/* Packs the usual K-quants a panel at a time, straight from their blocks. A streamed expert is
 * packed at every miss, and this takes little longer than copying it. The bytes are those that
 * mk_pack_row() gives. */
#ifndef MK_FORMAT_PANELS_H
#define MK_FORMAT_PANELS_H

#include "format/packed.h"
#include <moekit/matrix.h>

/* `rows` has the stored bytes of all 16 rows, `stride` apart. */
typedef void mk_panel_packer(const struct mk_packed *packed, int64_t panel, const uint8_t *rows,
                             int64_t stride);

/* Returns NULL for a format that is packed row by row. */
mk_panel_packer *mk_panel_packer_for(moekit_format format);

#endif
