/* Expands codebook indices into the codes and scales that the other kernels read.
 * format/codebook.h describes the indices.
 *
 * The file that includes this sets VECTOR_BYTES. If it can look indices up in vectors, it defines
 * look_up(), and VECTOR_INDEX_BITS as the longest index that this takes. */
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
};

/* Each entry is loaded straight into its lane, which spares joining and storing the pairs. On most
 * processors gather instructions are no faster than this, and on some far slower. */
MK_INLINE void look_up_singly(struct mk_codebook book, union line *line) {
    typedef uint16_t eight_entries __attribute__((vector_size(16)));
    MK_UNROLL
    for (int64_t row = 0; row < MK_PANEL; row += 4) {
        eight_entries entries = {0};
        MK_UNROLL
        for (int64_t i = 0; i < 4; i++) {
            uint32_t pair = line->pairs[row + i];
            __asm__("" : "+r"(pair)); /* or the compiler would imitate a gather */
            entries[2 * i] = book.grid[pair & UINT16_MAX];
            entries[2 * i + 1] = book.grid[pair >> 16];
        }
        memcpy(line->pairs + row, &entries, sizeof entries);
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
    words indices = {0};
    MK_UNROLL
    for (int i = 0; i < MK_INDEX_PIECES; i++) {
        struct mk_index_piece piece = mk_index_piece(book, (int)pair, i);
        if (!piece.width) continue;
        words line = load_part(lines, piece.line, part);
        int up = piece.to - piece.from;
        indices |= (up < 0 ? line >> -up : line << up) & 0x00010001 * ((1U << piece.width) - 1)
                                                             << piece.to;
    }
    return indices;
}

/* Turns a pair of entries into four bytes, one for each column of a quad. The first entry's nibbles
 * become the low ones. */
MK_INLINE words by_column(words pair) {
    words differing = (pair ^ pair >> 12) & 0x0000F0F0;
    return pair ^ differing ^ differing << 12;
}

/* Moves two planes of 2-bit levels to their places among three, as MK_CODE_PIECES lays them out. */
MK_INLINE void widen_levels(words planes[4]) {
    planes[2] = (planes[0] >> 4 & in_each_byte(0x03)) | (planes[1] >> 1 & in_each_byte(0x18));
    MK_UNROLL
    for (int i = 0; i < 2; i++)
        planes[i] = (planes[i] & in_each_byte(0xC3)) | (planes[i] << 1 & in_each_byte(0x18));
}

/* An entry's sign is the top bit of both of its quads' codes. */
MK_INLINE void add_entry_signs(words signs, int64_t kblock, words planes[4]) {
    static const struct {
        int plane;
        uint32_t bits;
    } tops[4] = {{0, 0x24}, {2, 0x44}, {1, 0x24}, {2, 0xA0}};
    MK_UNROLL
    for (int entry = 0; entry < 4; entry++) {
        int bit = (int)(2 * kblock) + entry / 2 + entry % 2 * 16;
        words all = (words)((signed_words)(signs << (31 - bit)) >> 31);
        planes[tops[entry].plane] |= all & in_each_byte(tops[entry].bits);
    }
}

MK_INLINE void add_weight_signs(struct mk_codebook book, words signs, words planes[4]) {
    if (book.code_bits == 3) {
        planes[0] |= signs << 2 & in_each_byte(0x24);
        planes[1] |= signs << 1 & in_each_byte(0x24);
        planes[2] |= signs & in_each_byte(0xE4);
        return;
    }
    MK_UNROLL
    for (int i = 0; i < 4; i++) {
        words top = signs << (3 - i) & in_each_byte(0x88);
        if (book.signs == MK_SIGNS_BY_WEIGHT) planes[i] |= top;
        else planes[i] ^= ((top << 1) - (top >> 3)) ^ in_each_byte(0x88); /* 15 times each sign */
    }
}

MK_INLINE void store_kblock(struct mk_codebook book, const uint8_t *restrict lines, int64_t kblock,
                            const union line *entries, uint8_t *restrict codes,
                            int64_t plane_stride) {
    for (int64_t part = 0; part < PARTS; part++) {
        words planes[4];
        MK_UNROLL
        for (int64_t i = 0; i < mk_index_lines(book).pairs / MK_SUPER_KBLOCKS; i++)
            planes[i] = by_column(entries[i].parts[part]);
        /* The levels alone are already planes of 2-bit or 4-bit codes. */
        if (book.code_bits == 3) widen_levels(planes);
        int64_t signs = mk_index_lines(book).signs;
        if (book.signs == MK_SIGNS_BY_ENTRY)
            add_entry_signs(load_part(lines, signs, part), kblock, planes);
        else if (book.signs != MK_SIGNS_BY_GROUP)
            add_weight_signs(book, load_part(lines, signs + kblock, part), planes);
        MK_UNROLL
        for (int64_t i = 0; i < book.code_bits; i++)
            memcpy(codes + i * plane_stride + kblock * MK_LINE + part * VECTOR_BYTES, &planes[i],
                   VECTOR_BYTES);
    }
}

/* All indices are made before any is looked up, and looked up before any is used, so that no load
 * has to wait for stores of another width. */
MK_INLINE void expand_singly(struct mk_codebook book, const uint8_t *restrict lines,
                             uint8_t *restrict codes, int64_t plane_stride) {
    int64_t pairs = mk_index_lines(book).pairs;
    union line entries[MK_SUPERBLOCK / MK_QUAD / 2];
    for (int64_t part = 0; part < PARTS; part++) {
        MK_UNROLL
        for (int64_t pair = 0; pair < pairs; pair++)
            entries[pair].parts[part] = indices_of(book, lines, pair, part);
    }
    for (int64_t pair = 0; pair < pairs; pair++) {
        __builtin_prefetch(lines + MK_INDEX_PREFETCH_BYTES + pair * MK_LINE);
        look_up_singly(book, &entries[pair]);
    }
    for (int64_t line = pairs; line < mk_index_lines(book).end; line++)
        __builtin_prefetch(lines + MK_INDEX_PREFETCH_BYTES + line * MK_LINE);
    for (int64_t kblock = 0; kblock < MK_SUPER_KBLOCKS; kblock++)
        store_kblock(book, lines, kblock, entries + kblock * pairs / MK_SUPER_KBLOCKS, codes,
                     plane_stride);
}

#ifdef VECTOR_INDEX_BITS
/* Returns the entries of a vector of 16-bit indices. */
MK_INLINE words look_up(struct mk_codebook book, words indices);

/* One K-block's lookups overlap with the shifts and masks of its neighbours. */
MK_INLINE void expand_in_registers(struct mk_codebook book, const uint8_t *restrict lines,
                                   uint8_t *restrict codes, int64_t plane_stride) {
    struct mk_index_lines at = mk_index_lines(book);
    int64_t pairs = at.pairs / MK_SUPER_KBLOCKS;
    MK_UNROLL
    for (int64_t kblock = 0; kblock < MK_SUPER_KBLOCKS; kblock++) {
        MK_UNROLL
        for (int64_t line = kblock; line < at.end; line += MK_SUPER_KBLOCKS)
            __builtin_prefetch(lines + MK_INDEX_PREFETCH_BYTES + line * MK_LINE);
        union line entries[4];
        MK_UNROLL
        for (int64_t i = 0; i < pairs * PARTS; i++)
            entries[i / PARTS].parts[i % PARTS] =
                look_up(book, indices_of(book, lines, kblock * pairs + i / PARTS, i % PARTS));
        store_kblock(book, lines, kblock, entries, codes, plane_stride);
    }
}
#endif

MK_INLINE void expand_codes(struct mk_codebook book, const uint8_t *lines, uint8_t *codes,
                            int64_t plane_stride) {
#ifdef VECTOR_INDEX_BITS
    if (book.index_bits <= VECTOR_INDEX_BITS) {
        expand_in_registers(book, lines, codes, plane_stride);
        return;
    }
#endif
    expand_singly(book, lines, codes, plane_stride);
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
