/* Expands codebook indices into the codes and scales that the other kernels read.
 * format/codebook.h describes the indices.
 *
 * The file that includes this sets VECTOR_BYTES, and defines look_up_line(). */
#ifndef MK_KERNELS_EXPANSION_LOOPS_H
#define MK_KERNELS_EXPANSION_LOOPS_H

#include "kernels/loops.h"

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_words __attribute__((vector_size(VECTOR_BYTES)));

enum { PARTS = MK_LINE / VECTOR_BYTES, LINE_ENTRIES = MK_LINE / 2 };

/* A pair of indices for each row of a panel, or the entries that they stand for. */
union line {
    words parts[PARTS];
    uint32_t pairs[MK_PANEL];
    uint16_t halves[LINE_ENTRIES];
};

/* Replaces each index with its entry. */
MK_INLINE void look_up_line(struct mk_codebook book, union line *line);

/* Gather instructions are no faster than this, and on some processors far slower. */
MK_INLINE void look_up_singly(struct mk_codebook book, union line *line) {
    MK_UNROLL
    for (int64_t row = 0; row < MK_PANEL; row++) {
        uint32_t pair =
            book.grid[line->halves[2 * row]] | (uint32_t)book.grid[line->halves[2 * row + 1]] << 16;
        __asm__("" : "+r"(pair)); /* or the compiler would imitate a gather */
        line->pairs[row] = pair;
    }
}

MK_INLINE words load_part(const uint8_t *lines, int64_t line, int64_t part) {
    words loaded;
    memcpy(&loaded, lines + line * MK_LINE + part * VECTOR_BYTES, sizeof loaded);
    return loaded;
}

MK_INLINE uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101U; }

MK_INLINE words indices_of(struct mk_codebook book, const uint8_t *lines, int64_t pair,
                           int64_t part) {
    struct mk_index_lines at = mk_index_lines(book);
    words indices = load_part(lines, pair / 2, part) >> (int)(pair % 2 * 8) & 0x00FF00FF;
    MK_UNROLL
    for (int bit = 8; bit < book.index_bits; bit++) {
        words high = load_part(lines, at.high_bits + ((bit - 8) * at.pairs + pair) / 16, part);
        int up = bit - (int)(pair % 16);
        indices |= (up < 0 ? high >> -up : high << up) & 0x00010001U << bit;
    }
    return indices;
}

/* Turns a pair of entries into four bytes, one for each column of a quad. The first entry's nibbles
 * become the low ones. */
MK_INLINE words by_column(words pair) {
    words differing = (pair ^ pair >> 12) & 0x0000F0F0;
    return pair ^ differing ^ differing << 12;
}

/* Returns a K-block's signs, as they are stored when each weight has its own. */
MK_INLINE words signs_of(struct mk_codebook book, const uint8_t *lines, int64_t kblock,
                         int64_t part) {
    int64_t first = mk_index_lines(book).signs;
    if (book.signs != MK_SIGNS_BY_ENTRY) return load_part(lines, first + kblock, part);
    words bits = load_part(lines, first, part) >> (int)(2 * kblock);
    words signs = {0};
    MK_UNROLL
    for (int entry = 0; entry < 4; entry++) {
        words all = (words)((signed_words)(bits << (31 - entry / 2 - entry % 2 * 16)) >> 31);
        signs |= all & in_each_byte(1U << mk_sign_bit(book, 2 * entry) |
                                    1U << mk_sign_bit(book, 2 * entry + 1));
    }
    return signs;
}

/* Makes a K-block's planes, as MK_CODE_PIECES lays them out. The levels alone are already planes of
 * 2-bit or 4-bit codes. */
MK_INLINE void add_signs(struct mk_codebook book, words signs, words planes[4]) {
    if (book.code_bits == 3) {
        planes[2] = (planes[0] >> 4 & in_each_byte(0x03)) | (planes[1] >> 1 & in_each_byte(0x18)) |
                    (signs & in_each_byte(0xE4));
        MK_UNROLL
        for (int i = 0; i < 2; i++)
            planes[i] = (planes[i] & in_each_byte(0xC3)) | (planes[i] << 1 & in_each_byte(0x18)) |
                        (signs << (2 - i) & in_each_byte(0x24));
        return;
    }
    MK_UNROLL
    for (int i = 0; i < 4; i++) {
        words top = signs << (3 - i) & in_each_byte(0x88);
        if (book.signs == MK_SIGNS_BY_WEIGHT) planes[i] |= top;
        else planes[i] ^= ((top << 1) - (top >> 3)) ^ in_each_byte(0x88); /* 15 times each sign */
    }
}

/* All indices are made before any is looked up, and looked up before any is used, so that no load
 * has to wait for stores of another width. */
MK_INLINE void expand_codes(struct mk_codebook book, const uint8_t *restrict lines,
                            uint8_t *restrict codes, int64_t plane_stride) {
    int64_t pairs = mk_index_lines(book).pairs;
    int64_t kblock_pairs = pairs / MK_SUPER_KBLOCKS;
    union line entries[MK_SUPERBLOCK / MK_QUAD / 2];
    for (int64_t part = 0; part < PARTS; part++) {
        MK_UNROLL
        for (int64_t pair = 0; pair < pairs; pair++)
            entries[pair].parts[part] = indices_of(book, lines, pair, part);
    }
    for (int64_t pair = 0; pair < pairs; pair++) {
        __builtin_prefetch(lines + MK_INDEX_PREFETCH_BYTES + pair * MK_LINE);
        look_up_line(book, &entries[pair]);
    }
    for (int64_t line = pairs; line < mk_index_lines(book).end; line++)
        __builtin_prefetch(lines + MK_INDEX_PREFETCH_BYTES + line * MK_LINE);
    for (int64_t kblock = 0; kblock < MK_SUPER_KBLOCKS; kblock++)
        for (int64_t part = 0; part < PARTS; part++) {
            words planes[4];
            MK_UNROLL
            for (int64_t i = 0; i < kblock_pairs; i++)
                planes[i] = by_column(entries[kblock * kblock_pairs + i].parts[part]);
            if (book.signs != MK_SIGNS_BY_GROUP)
                add_signs(book, signs_of(book, lines, kblock, part), planes);
            MK_UNROLL
            for (int64_t i = 0; i < book.code_bits; i++)
                memcpy(codes + i * plane_stride + kblock * MK_LINE + part * VECTOR_BYTES,
                       &planes[i], VECTOR_BYTES);
        }
}

/* Returns the end of what it wrote. */
MK_INLINE uint8_t *expand_scales(struct mk_codebook book, const uint8_t *restrict stored,
                                 uint8_t *restrict out) {
    int64_t bytes = mk_nibble_bytes(book);
    bool minimums = book.signs == MK_SIGNS_BY_GROUP;
    for (int64_t at = 0; at < MK_D_BYTES + bytes; at += MK_LINE)
        __builtin_prefetch(stored + at + MK_PREFETCH_BYTES);
    for (int i = 0; i <= minimums; i++, out += MK_D_BYTES) memcpy(out, stored, MK_D_BYTES);
    uint8_t nibbles[MK_SUPERBLOCK];
    for (int64_t i = 0; i < bytes; i++) {
        nibbles[i] = stored[MK_D_BYTES + i] & 15;
        nibbles[bytes + i] = stored[MK_D_BYTES + i] >> 4;
    }
    /* Minimums alternate with the scales, a group at a time. */
    int64_t run = minimums ? MK_PANEL : 2 * bytes;
    for (int64_t first = 0; first < 2 * bytes; first += run, out += run << minimums) {
#pragma GCC unroll 1 /* unrolled first, it would not be vectorised */
        for (int64_t i = 0; i < run; i++) {
            out[i] = mk_codebook_scale(book, nibbles[first + i]);
            if (minimums) out[run + i] = mk_codebook_minimum(nibbles[first + i]);
        }
    }
    return out;
}

MK_INLINE void expand_as(struct mk_codebook book, const struct mk_packed *w, int64_t panel,
                         int64_t first_kblock, const struct mk_packed *out) {
    struct mk_index_place place = mk_index_place(w, panel, first_kblock / MK_SUPER_KBLOCKS);
    uint8_t *scales = out->scales;
    for (int64_t kblock = 0; kblock < out->kblocks; kblock += MK_SUPER_KBLOCKS) {
        scales = expand_scales(book, place.scales, scales);
        expand_codes(book, place.lines, out->codes + kblock * MK_LINE, out->plane_stride);
        place.lines += mk_index_lines(book).end * MK_LINE;
        place.scales += MK_D_BYTES + mk_nibble_bytes(book);
    }
}

static void expand(const struct mk_packed *w, int64_t panel, int64_t first_kblock,
                   const struct mk_packed *out) {
#ifdef MK_ROLLED
    expand_as(mk_codebook(w->codebook), w, panel, first_kblock, out);
#else
#define EXPAND(name, ...)                                                                          \
    if (w->codebook == mk_codebook_##name)                                                         \
        expand_as(mk_codebook(mk_codebook_##name), w, panel, first_kblock, out);
    MK_CODEBOOKS(EXPAND)
#endif
}

#endif
