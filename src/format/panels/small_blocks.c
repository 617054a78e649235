/* The blocks of 32 weights. format/gguf/plain.c and tables.c describe them: a scale, perhaps a
 * minimum, and then the codes. */
#include "format/panels/lanes.h"

/* Gives each of a word's lowest four bits a byte of its own. */
MK_INLINE mk_lanes spread_four_bits(mk_lanes word) {
    word &= 15;
    word |= word << 14;
    return (word | word << 7) & 0x01010101U;
}

MK_INLINE void read_quads(const uint8_t *codes, int64_t stride, int bits,
                          mk_lanes quads[MK_QUADS]) {
    if (bits == 8) {
        mk_transpose_words(codes, stride, quads);
        mk_transpose_words(codes + sizeof *quads, stride, quads + MK_LANES);
        return;
    }
    mk_lanes nibbles[MK_LANES];
    mk_lanes fifth_bits[MK_LANES] = {{0}}; /* only the first word is theirs */
    mk_transpose_words(codes + (bits == 5 ? 4 : 0), stride, nibbles);
    if (bits == 5) mk_transpose_words(codes, stride, fifth_bits);
#pragma GCC unroll 8
    for (int quad = 0; quad < MK_QUADS; quad++)
        quads[quad] = mk_move_lane_bits(nibbles[quad % 4], quad / 4 * 4, 4, 0) |
                      spread_four_bits(fifth_bits[0] >> 4 * quad) << 4;
}

/* `fields` is 2 for a block with a minimum, and otherwise 1. */
MK_INLINE void pack_panel(const struct mk_packed *packed, int64_t panel, const uint8_t *block,
                          int64_t stride, int bits, int64_t field_bytes, int fields) {
    const int64_t plane_stride = packed->plane_stride;
    uint8_t *codes = (uint8_t *)mk_kblock_codes(packed, panel, 0);
    uint8_t *scales = packed->scales + panel * packed->panel_scale_bytes;
    for (int64_t left = packed->kblocks; left > 0; left--, codes += mk_kblock_bytes(bits)) {
        for (int i = 0; i < fields; i++, block += field_bytes)
            scales = mk_write_field(block, stride, field_bytes, scales);
        for (int64_t v = 0; v < MK_PANEL_VECTORS; v++) {
            mk_lanes quads[MK_QUADS];
            read_quads(block + v * MK_LANES * stride, stride, bits, quads);
            mk_write_quads(quads, bits, codes + v * sizeof *quads, plane_stride);
        }
        block += MK_KBLOCK * bits / 8;
    }
}

#define DEFINE_PACKER(name, ...)                                                                   \
    void mk_pack_##name##_panel(const struct mk_packed *packed, int64_t panel,                     \
                                const uint8_t *rows, int64_t stride) {                             \
        pack_panel(packed, panel, rows, stride, __VA_ARGS__);                                      \
    }

DEFINE_PACKER(q4_0, 4, 2, 1)
DEFINE_PACKER(q4_1, 4, 2, 2)
DEFINE_PACKER(q5_0, 5, 2, 1)
DEFINE_PACKER(q5_1, 5, 2, 2)
DEFINE_PACKER(q8_0, 8, 2, 1)
DEFINE_PACKER(iq4_nl, 4, 2, 1)
DEFINE_PACKER(mxfp4, 4, 1, 1)
