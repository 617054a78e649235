/* The codebook types, IQ1 to IQ3, whose weights are stored as indices into a grid of 4 or 8 weights
 * an entry.
 *
 * They are packed in one of two ways. Expanded, each weight has a small code of its own, in the
 * layout of packed.h. That takes up to twice the bytes of the file. As indices, they stay about the
 * size of the file, and a panel is expanded into the same layout just before it is multiplied.
 *
 * The indices of a panel's super-block are a run of lines, each with one 32-bit word for each row.
 * Each 16-bit half of a word serves one entry of a neighbouring pair.
 * - Indices of b bits: b lines for every 16 pairs. The first b pairs are the low bits of a line
 * each, and the others fill the bits that are left, in the pieces that mk_index_piece() gives.
 * - Signs by entry: one line for the 16 pairs, the first in each half's lowest bit.
 * - Signs by weight: a line for each K-block, in which byte j of a word has the signs of column j
 *   of every quad, at the bits that mk_sign_bit() gives.
 *
 * The super-block's scales are in the array of scales: 16 d, and then a nibble for each group and
 * row. The low nibbles are the first half of the groups. */
#ifndef MK_FORMAT_CODEBOOK_H
#define MK_FORMAT_CODEBOOK_H

#include "format/gguf/grids.h"
#include "format/layout.h"

enum mk_signs {
    MK_SIGNS_BY_WEIGHT,        /* the sign is the top bit of a weight's code */
    MK_SIGNS_BY_WEIGHT_EVENLY, /* the codes are evenly spaced, so a sign inverts all their bits */
    MK_SIGNS_BY_ENTRY,         /* of a shift by 1/8; it is the top bit of the entry's codes */
    MK_SIGNS_BY_GROUP,         /* of the same shift; it is the top bit of the group's scale */
};

struct mk_codebook {
    const uint16_t *grid;
    int index_bits, entry_columns;
    int code_bits, group; /* as in the expanded layout */
    enum mk_signs signs;
};

/* X(name, the fields of its struct mk_codebook) */
#define MK_CODEBOOKS(X)                                                                            \
    X(iq1_s, mk_grid_iq1, 11, 8, 2, 32, MK_SIGNS_BY_GROUP)                                         \
    X(iq1_m, mk_grid_iq1, 11, 8, 3, 16, MK_SIGNS_BY_ENTRY)                                         \
    X(iq2_xxs, mk_grid_iq2_xxs, 8, 8, 3, 32, MK_SIGNS_BY_WEIGHT)                                   \
    X(iq2_xs, mk_grid_iq2_xs, 9, 8, 3, 16, MK_SIGNS_BY_WEIGHT)                                     \
    X(iq2_s, mk_grid_iq2_s, 10, 8, 3, 16, MK_SIGNS_BY_WEIGHT)                                      \
    X(iq3_xxs, mk_grid_iq3_xxs, 8, 4, 4, 32, MK_SIGNS_BY_WEIGHT)                                   \
    X(iq3_s, mk_grid_iq3_s, 9, 4, 4, 32, MK_SIGNS_BY_WEIGHT_EVENLY)

#define MK_CODEBOOK_ID(name, ...) mk_codebook_##name,
enum mk_codebook_id { MK_NO_CODEBOOK, MK_CODEBOOKS(MK_CODEBOOK_ID) MK_CODEBOOK_COUNT };

/* It is inlined so that loops can be compiled for one codebook. */
MK_INLINE struct mk_codebook mk_codebook(enum mk_codebook_id id) {
#define MK_CODEBOOK_ROW(name, ...) [mk_codebook_##name] = {__VA_ARGS__},
    static const struct mk_codebook codebooks[] = {MK_CODEBOOKS(MK_CODEBOOK_ROW)};
    return codebooks[id];
}

/* A block of 256 weights, with the fields that each type scatters in its own way put in order. */
struct mk_indexed_block {
    uint16_t d;
    uint16_t indices[MK_SUPERBLOCK / MK_QUAD];
    uint8_t signs[MK_SUPERBLOCK / 8];   /* by weight, a bit each; by entry, 0 or 1 */
    uint8_t scales[MK_SUPERBLOCK / 16]; /* 4 bits each */
};

/* These two give a group's scale and minimum in the expanded layout. With signs by group, a weight
 * in eighths is 8 * scale * code - (7 or 9) * scale. */
MK_INLINE uint8_t mk_codebook_scale(struct mk_codebook book, uint8_t nibble) {
    return (uint8_t)(book.signs == MK_SIGNS_BY_GROUP ? 16 * (nibble & 7) + 8 : 2 * nibble + 1);
}

MK_INLINE uint8_t mk_codebook_minimum(uint8_t nibble) {
    uint8_t scale = (uint8_t)(2 * (nibble & 7) + 1);
    return (uint8_t)(8 * scale + (nibble & 8 ? scale : -scale));
}

/* These bits are the ones from which the fewest shifts bring the signs to their places in
 * MK_CODE_PIECES. */
MK_INLINE int mk_sign_bit(struct mk_codebook book, int quad) {
    static const int with_three_bits[MK_QUADS] = {0, 3, 2, 6, 1, 4, 5, 7};
    return book.code_bits == 3 ? with_three_bits[quad] : quad / 2 + quad % 2 * 4;
}

/* Where a super-block's parts begin, in lines. */
struct mk_index_lines {
    int64_t pairs; /* of entries, in a row of the super-block */
    int64_t signs, end;
};

MK_INLINE struct mk_index_lines mk_index_lines(struct mk_codebook book) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): only a format with a codebook gets here
    int64_t pairs = MK_SUPERBLOCK / book.entry_columns / 2;
    int64_t signs = book.index_bits * pairs / 16;
    int64_t sign_lines = book.signs == MK_SIGNS_BY_GROUP   ? 0
                         : book.signs == MK_SIGNS_BY_ENTRY ? 1
                                                           : MK_SUPERBLOCK / MK_KBLOCK;
    return (struct mk_index_lines){pairs, signs, signs + sign_lines};
}

/* `width` bits of an index, from its bit `to` on, which are stored in a line from bit `from` on. */
struct mk_index_piece {
    int line, from, width, to;
};

enum { MK_INDEX_PIECES = 3 }; /* the most that an index has; those that it lacks have no width */

MK_INLINE struct mk_index_piece mk_index_piece(struct mk_codebook book, int pair, int piece) {
    int bits = book.index_bits;
    int first_line = pair / 16 * bits;
    pair %= 16;
    if (pair < bits) return (struct mk_index_piece){first_line + pair, 0, piece ? 0 : bits, 0};
    /* Count through the spare bits of all lines, as if they were joined. */
    int spare = 16 - bits;
    int start = (pair - bits) * bits;
    int line = start / spare + piece;
    int begin = piece ? line * spare : start;
    int width = (int)mk_min(start + bits, (int64_t)(line + 1) * spare) - begin;
    return (struct mk_index_piece){first_line + line, bits + begin % spare, width > 0 ? width : 0,
                                   begin - start};
}

enum { MK_D_BYTES = 2 * MK_PANEL }; /* of a panel's super-block */

/* Returns the bytes of a super-block's nibbles, which follow its d. */
MK_INLINE int64_t mk_nibble_bytes(struct mk_codebook book) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): only a format with a codebook gets here
    return MK_SUPERBLOCK / book.group * MK_PANEL / 2;
}

/* Writes one row of a panel's super-block to its lines and its scales. */
void mk_pack_indexed_block(enum mk_codebook_id id, const struct mk_indexed_block *block,
                           int64_t lane, uint8_t *lines, uint8_t *scales);

#endif
