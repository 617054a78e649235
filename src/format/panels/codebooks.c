/* The IQ types, where they are held as indices. format/gguf/codebooks.c describes their blocks in
 * bytes. This file counts in words and bits, from after the block's d. */
#include "format/panels/lanes.h"

enum { MOST_WORDS = 27, MOST_PAIRS = MK_SUPERBLOCK / MK_QUAD / 2, MOST_NIBBLE_ROWS = 8 };

MK_INLINE mk_lanes field(const mk_lanes *words, int bit, int width) {
    return words[bit / 32] >> bit % 32 & ((1U << width) - 1);
}

/* Returns an index's bits above its lowest eight. */
MK_INLINE mk_lanes high_bits(enum mk_codebook_id id, const mk_lanes *words, int index) {
    switch (id) {
    case mk_codebook_iq1_s: return field(words + 8, 16 * (index / 4) + 3 * (index % 4), 3);
    case mk_codebook_iq1_m: return field(words + 8, 4 * index, 3);
    case mk_codebook_iq2_s: return field(words + 16, 2 * index, 2);
    case mk_codebook_iq3_s: return field(words + 16, index, 1);
    default: return (mk_lanes){0};
    }
}

/* Returns two neighbouring indices, one in each half of the word. */
MK_INLINE mk_lanes index_pair(enum mk_codebook_id id, const mk_lanes *words, int pair) {
    if (id == mk_codebook_iq2_xs) return words[pair] & 0x01FF01FFU;
    mk_lanes bytes = words[id == mk_codebook_iq2_xxs ? pair / 2 * 2 : pair / 2] >> pair % 2 * 16;
    return (bytes & 0xFF) | (bytes & 0xFF00) << 8 | high_bits(id, words, 2 * pair) << 8 |
           high_bits(id, words, 2 * pair + 1) << 24;
}

/* Sets each byte's top bit so that its number of minus signs is even. */
MK_INLINE mk_lanes with_eighth_signs(mk_lanes bytes) {
    mk_lanes parity = bytes ^ bytes >> 4;
    parity ^= parity >> 2;
    return bytes | mk_move_lane_bits(parity ^ parity >> 1, 0, 1, 7);
}

MK_INLINE mk_lanes signs_of_group_word(mk_lanes word) {
    return with_eighth_signs((word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) |
                             (word << 3 & 0x7F000000));
}

/* Returns the signs of a K-block's 32 columns, in their order. */
MK_INLINE mk_lanes stored_signs(enum mk_codebook_id id, const mk_lanes *words, int kblock) {
    switch (id) {
    case mk_codebook_iq2_xxs: return signs_of_group_word(words[2 * kblock + 1]);
    case mk_codebook_iq3_xxs: return signs_of_group_word(words[16 + kblock]);
    case mk_codebook_iq2_s: return words[8 + kblock];
    case mk_codebook_iq3_s: return words[18 + kblock];
    default:
        return with_eighth_signs(
            field(words, 64 * kblock + 9, 7) | field(words, 64 * kblock + 25, 7) << 8 |
            field(words, 64 * kblock + 41, 7) << 16 | field(words, 64 * kblock + 57, 7) << 24);
    }
}

/* Exchanges the bits of `mask` with those that are `distance` above them. */
MK_INLINE mk_lanes swap_bits(mk_lanes word, uint32_t mask, int distance) {
    mk_lanes differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
}

/* Two swaps bring column j of every quad into byte j, at bit quad / 2 + quad % 2 * 4. */
MK_INLINE mk_lanes signs_by_weight(struct mk_codebook book, mk_lanes stored) {
    mk_lanes by_column = swap_bits(swap_bits(stored, 0x0000CCCC, 14), 0x00AA00AA, 7);
    mk_lanes word = {0};
#pragma GCC unroll 8
    for (int quad = 0; quad < MK_QUADS; quad++)
        word |= mk_move_lane_bits(by_column, quad / 2 + quad % 2 * 4, 1, mk_sign_bit(book, quad));
    return word;
}

MK_INLINE mk_lanes signs_by_entry(const mk_lanes *words) {
    mk_lanes word = {0};
#pragma GCC unroll 32
    for (int entry = 0; entry < 32; entry++)
        word |= field(words + 8, 4 * entry + 3, 1) << (entry / 2 + entry % 2 * 16);
    return word;
}

MK_INLINE mk_lanes scale_of(enum mk_codebook_id id, const mk_lanes *words, int group) {
    switch (id) {
    case mk_codebook_iq1_s: return field(words + 8, 16 * group + 12, 4);
    case mk_codebook_iq1_m: return field(words + 12, 16 * (group / 4) + 3 * (group % 4), 3);
    case mk_codebook_iq2_xxs: return words[2 * group + 1] >> 28;
    case mk_codebook_iq2_xs: return field(words + 16, 4 * group, 4);
    case mk_codebook_iq2_s: return field(words + 18, 4 * group, 4);
    case mk_codebook_iq3_xxs: return words[16 + group] >> 28;
    default: return field(words + 26, 4 * group, 4);
    }
}

MK_INLINE void write_lines(enum mk_codebook_id id, const mk_lanes *words, uint8_t *out) {
    struct mk_codebook book = mk_codebook(id);
    struct mk_index_lines lines = mk_index_lines(book);
    mk_lanes packed[MOST_PAIRS] = {{0}};
#pragma GCC unroll 96
    for (int i = 0; i < lines.pairs * MK_INDEX_PIECES; i++) {
        int pair = i / MK_INDEX_PIECES;
        struct mk_index_piece piece = mk_index_piece(book, pair, i % MK_INDEX_PIECES);
        if (!piece.width) continue;
        uint32_t mask = 0x00010001 * ((1U << piece.width) - 1);
        packed[piece.line] |= (index_pair(id, words, pair) >> piece.to & mask) << piece.from;
    }
#pragma GCC unroll 8
    for (int i = 0; i < lines.end - lines.signs; i++)
        packed[lines.signs + i] = book.signs == MK_SIGNS_BY_ENTRY
                                      ? signs_by_entry(words)
                                      : signs_by_weight(book, stored_signs(id, words, i));
#pragma GCC unroll 32
    for (int64_t line = 0; line < lines.end; line++)
        memcpy(out + line * MK_LINE, &packed[line], sizeof *packed);
}

/* IQ1_M has no field for d, and keeps a nibble of it in each 16 bits of scales. */
MK_INLINE mk_lanes scattered_d(const mk_lanes *words) {
    mk_lanes d = {0};
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) d |= field(words + 12, 16 * i + 12, 4) << 4 * i;
    return d;
}

MK_INLINE void pack_superblock(enum mk_codebook_id id, const uint8_t *block, int64_t stride,
                               int64_t block_bytes, struct mk_index_place place) {
    const int64_t d_bytes = id == mk_codebook_iq1_m ? 0 : 2;
    const int half = (int)(mk_nibble_bytes(mk_codebook(id)) / MK_PANEL); /* of the groups */
    union mk_panel_word nibbles[MOST_NIBBLE_ROWS];
    union mk_panel_word d;
    for (int64_t v = 0; v < MK_PANEL_VECTORS; v++) {
        mk_lanes words[MOST_WORDS];
        mk_transpose_run(block + d_bytes + v * MK_LANES * stride, stride,
                         (block_bytes - d_bytes) / 4, words);
        write_lines(id, words, place.lines + v * sizeof *words);
        if (!d_bytes) d.vectors[v] = scattered_d(words);
#pragma GCC unroll 8
        for (int i = 0; i < half; i++)
            nibbles[i].vectors[v] = scale_of(id, words, i) | scale_of(id, words, half + i) << 4;
    }
    if (d_bytes) mk_write_field(block, stride, 2, place.scales);
    else mk_write_field((const uint8_t *)d.rows, sizeof *d.rows, 2, place.scales);
    for (int64_t i = 0; i < half; i++)
        mk_write_bytes(&nibbles[i], 0, place.scales + MK_D_BYTES + i * MK_PANEL);
}

#define DEFINE_PACKER(name, block_bytes)                                                           \
    void mk_pack_##name##_panel(const struct mk_packed *packed, int64_t panel,                     \
                                const uint8_t *rows, int64_t stride) {                             \
        for (int64_t i = 0; i < packed->columns / MK_SUPERBLOCK; i++)                              \
            pack_superblock(mk_codebook_##name, rows + i * (block_bytes), stride, block_bytes,     \
                            mk_index_place(packed, panel, i));                                     \
    }

DEFINE_PACKER(iq1_s, 50)
DEFINE_PACKER(iq1_m, 56)
DEFINE_PACKER(iq2_xxs, 66)
DEFINE_PACKER(iq2_xs, 74)
DEFINE_PACKER(iq2_s, 82)
DEFINE_PACKER(iq3_xxs, 98)
DEFINE_PACKER(iq3_s, 110)
