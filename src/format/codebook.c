#include "format/codebook.h"

static void store_word(uint8_t *lane, int64_t line, uint32_t word) {
    memcpy(lane + line * MK_LINE, &word, sizeof word);
}

MK_INLINE uint32_t sign_word(struct mk_codebook book, const uint8_t signs[MK_KBLOCK / 8]) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int quad = 0; quad < MK_QUADS; quad++) {
        uint32_t four = signs[quad / 2] >> quad % 2 * 4 & 15;
        word |= (four * 0x00204081 & 0x01010101) << mk_sign_bit(book, quad); /* a bit a byte */
    }
    return word;
}

MK_INLINE void pack_block(struct mk_codebook book, const struct mk_indexed_block *restrict block,
                          uint8_t *restrict lane, uint8_t *restrict nibbles) {
    struct mk_index_lines lines = mk_index_lines(book);
    uint32_t pairs[MK_COUNT(block->indices) / 2];
    memcpy(pairs, block->indices, lines.pairs * sizeof *pairs);
    uint32_t words[MK_COUNT(pairs)] = {0};
#pragma GCC unroll 96
    for (int i = 0; i < lines.pairs * MK_INDEX_PIECES; i++) {
        struct mk_index_piece piece =
            mk_index_piece(book, i / MK_INDEX_PIECES, i % MK_INDEX_PIECES);
        if (!piece.width) continue;
        uint32_t mask = 0x00010001 * ((1U << piece.width) - 1);
        words[piece.line] |= (pairs[i / MK_INDEX_PIECES] >> piece.to & mask) << piece.from;
    }
    for (int64_t line = 0; line < lines.signs; line++) store_word(lane, line, words[line]);

    if (book.signs == MK_SIGNS_BY_ENTRY) {
        uint32_t word = 0;
        for (int64_t i = 0; i < 16; i++)
            word |= (block->signs[2 * i] | (uint32_t)block->signs[2 * i + 1] << 16) << i;
        store_word(lane, lines.signs, word);
    } else {
        for (int64_t kblock = 0; kblock < lines.end - lines.signs; kblock++)
            store_word(lane, lines.signs + kblock,
                       sign_word(book, block->signs + kblock * MK_KBLOCK / 8));
    }

    int64_t half = MK_SUPERBLOCK / book.group / 2;
    for (int64_t i = 0; i < half; i++)
        nibbles[i * MK_PANEL] = (uint8_t)(block->scales[i] | block->scales[half + i] << 4);
}

void mk_pack_indexed_block(enum mk_codebook_id id, const struct mk_indexed_block *block,
                           int64_t lane, uint8_t *lines, uint8_t *scales) {
    memcpy(scales + lane * sizeof block->d, &block->d, sizeof block->d);
#define PACK(name, ...)                                                                            \
    if (id == mk_codebook_##name)                                                                  \
        pack_block(mk_codebook(mk_codebook_##name), block, lines + lane * MK_QUAD,                 \
                   scales + MK_D_BYTES + lane);
    MK_CODEBOOKS(PACK)
}
