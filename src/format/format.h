/* A format is a layout and a function that splits its bytes into codes and scales. Decoding and
 * packing are both built on that function. */
#ifndef MK_FORMAT_FORMAT_H
#define MK_FORMAT_FORMAT_H

#include "format/codebook.h"
#include <moekit/matrix.h>

enum mk_storage {
    MK_NUMBERS,      /* whole bytes each, at any stride */
    MK_BLOCKS,       /* GGUF: codes and scales together */
    MK_BIT_STREAM,   /* codes alone */
    MK_COLUMN_WORDS, /* a bit stream in words, at any stride */
    MK_ROW_WORDS,    /* a word holds eight rows */
    MK_NO_WEIGHTS,   /* only for scales or indices */
};

struct mk_format {
    const char *name;
    enum mk_storage storage;
    bool needs_scales;
    bool zero_points_less_one; /* as GPTQ's first format stores them */
    bool high_nibble_first;
    struct mk_layout layout; /* a matrix's own scales and offsets add to this */
    int block_weights, block_bytes;
    int row_scale_bytes; /* of an f16 or f32 before a row's blocks, which multiplies them all */
    void (*split)(const uint8_t *restrict block, const struct mk_row *out);

    enum mk_codebook_id codebook;
    void (*read_indices)(const uint8_t *restrict block, struct mk_indexed_block *restrict out);
};

/* Returns NULL for a value that is not a format. */
const struct mk_format *mk_format(moekit_format format);

/* Returns the mk_scaling for scales of this format, or MK_SCALE_NONE. */
enum mk_scaling mk_scaling_of(moekit_format format);

/* Twice the values of FP4 codes, plus 12 to make them unsigned. */
extern const int8_t mk_fp4_table[16];
#define MK_FP4_VALUES .bits = 4, .table = mk_fp4_table, .largest = 24, .zero = 12, .unit = 0.5F

/* The layout fields of `n`-bit unsigned codes that need no table. */
#define MK_PLAIN_CODES(n) .bits = (n), .largest = (1 << (n)) - 1

/* Unpacks GGUF's bit planes: `run` bytes hold `run` codes in their lowest `bits` bits, the next
 * `run` codes in the bits above, and so on. With a shift, the bits go above those already in
 * `codes`. */
MK_INLINE void mk_split_planes(uint8_t *restrict codes, const uint8_t *restrict bytes, int count,
                               int bits, int run, int shift) {
    for (int first = 0; first < count; bytes += run)
        for (int position = 0; position < 8; position += bits, first += run)
            for (int i = 0; i < run; i++) {
                int field = bytes[i] >> position & ((1 << bits) - 1);
                codes[first + i] = (uint8_t)(shift ? codes[first + i] | field << shift : field);
            }
}

/* Bit n of `bits` becomes byte n of the result. */
static inline uint64_t mk_spread_bits(uint8_t bits) {
    uint64_t kept = bits * 0x0101010101010101U & 0x8040201008040201U;
    return (kept + 0x7F7F7F7F7F7F7F7FU) >> 7 & 0x0101010101010101U;
}

/* Returns field `index` of a stream of `bits`-bit fields, none of which crosses a byte boundary. */
static inline int mk_field(const uint8_t *bytes, int index, int bits) {
    return bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

#endif
