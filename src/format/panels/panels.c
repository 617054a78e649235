#include "format/panels/panels.h"

#include "format/format.h"

/* Floats may lie at any stride, have scales, or end within a K-block. Blocks never do. */
static bool is_plain(const moekit_matrix *matrix, const struct mk_packed *packed) {
    if (mk_format(matrix->weights.format)->storage == MK_BLOCKS) return true;
    return matrix->weights.column_stride == mk_code_bytes(&packed->layout) &&
           matrix->weights.row_stride >= matrix->weights.column_stride &&
           matrix->columns % MK_KBLOCK == 0 && packed->layout.scaling == MK_SCALE_NONE;
}

mk_panel_packer *mk_panel_packer_for(const moekit_matrix *matrix, const struct mk_packed *packed) {
    bool expanded = packed->codebook != MK_NO_CODEBOOK && !packed->indexed;
    if (expanded || packed->reordered || !is_plain(matrix, packed)) return NULL;
#define CHOOSE(id, packer)                                                                         \
    case id: return packer;
    switch (matrix->weights.format) {
        MK_PANEL_PACKERS(CHOOSE)
    default: return NULL;
    }
}
