/* A lane of the packed layout is one float32 or two bfloat16, so these need only transposing. */
#include "format/panels/lanes.h"

MK_INLINE void pack_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *rows,
                          int64_t stride, int bits) {
    const int64_t lines = mk_kblock_bytes(bits) / MK_LINE; /* of a K-block, in each plane */
    const int64_t plane_stride = packed->plane_stride;
    uint8_t *out = (uint8_t *)mk_kblock_codes(packed, panel, 0);
    for (int64_t left = packed->kblocks; left > 0; left--, out += lines * MK_LINE)
        for (int plane = 0; plane < mk_plane_count(bits); plane++)
            for (int64_t line = 0; line < lines; line += MK_LANES, rows += sizeof(mk_lanes))
                for (int64_t v = 0; v < MK_PANEL_VECTORS; v++) {
                    mk_lanes words[MK_LANES];
                    mk_transpose_words(rows + v * MK_LANES * stride, stride, words);
                    uint8_t *lanes = out + plane * plane_stride + v * sizeof *words;
#pragma GCC unroll 4
                    for (int64_t i = 0; i < MK_LANES; i++)
                        memcpy(lanes + (line + i) * MK_LINE, &words[i], sizeof *words);
                }
}

void mk_pack_f32_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *rows,
                       int64_t stride) {
    pack_panel(packed, panel, rows, stride, 32);
}

void mk_pack_bf16_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *rows,
                        int64_t stride) {
    pack_panel(packed, panel, rows, stride, 16);
}
