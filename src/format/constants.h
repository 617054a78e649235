/* The constants of layout.h and packed.h. GPU kernels read this file too, so it includes nothing.
 */
#ifndef MK_FORMAT_CONSTANTS_H
#define MK_FORMAT_CONSTANTS_H

/* With two levels of scales, this many columns share the f16 scales d and m. */
enum { MK_SUPERBLOCK = 256 };

/* Packed files depend on the numbers of these three enums, so they grow only at their end. */
enum mk_values {
    MK_UNSIGNED, /* 0 to `largest` */
    MK_SIGNED,   /* any int8 */
    MK_FLOAT32,
    MK_FLOAT16,
    MK_BFLOAT16,
    MK_FLOAT8,
};

enum mk_scaling {
    MK_SCALE_NONE,
    MK_SCALE_F32,
    MK_SCALE_F16,
    MK_SCALE_BF16,
    MK_SCALE_E8M0,
    MK_SCALE_E4M3,
    MK_SCALE_SUB_I8, /* scale = d * int8 */
    MK_SCALE_SUB_U8, /* scale = d * uint8, minimum = -m * a second uint8 */
    MK_SCALE_SUB_U4, /* the same from the low and high nibble of one byte */
};

enum mk_offset {
    MK_OFFSET_NONE,
    MK_OFFSET_MINIMUM,    /* stored like the scale */
    MK_OFFSET_ZERO_POINT, /* uint8 */
};

/* packed.h explains these. A line is one unpacked quad, and also one cache line. */
enum { MK_PANEL = 16, MK_KBLOCK = 32, MK_QUAD = 4, MK_QUADS = MK_KBLOCK / MK_QUAD, MK_LINE = 64 };

/* One piece of a quad's packed codes. Bits `to` to `to + width` of each code are stored in bits
 * `from` to `from + width` of a byte in that plane. */
struct mk_piece {
    unsigned char plane, from, width, to;
};

enum { MK_PIECES = 3 };

/* The pieces of each quad, for codes of 2 to 6 bits. A width of 0 marks an unused piece. Most quads
 * are in one piece, which costs a mask and at most one shift to unpack. The others fill the bits
 * that are left. */
/* clang-format off */
#define MK_CODE_PIECES { \
    {{{0, 0, 2, 0}}, {{0, 2, 2, 0}}, {{0, 4, 2, 0}}, {{0, 6, 2, 0}}, \
     {{1, 0, 2, 0}}, {{1, 2, 2, 0}}, {{1, 4, 2, 0}}, {{1, 6, 2, 0}}}, \
    {{{0, 0, 3, 0}}, {{0, 3, 3, 0}}, {{2, 0, 3, 0}}, {{0, 6, 2, 0}, {2, 6, 1, 2}}, \
     {{1, 0, 3, 0}}, {{1, 3, 3, 0}}, {{2, 3, 3, 0}}, {{1, 6, 2, 0}, {2, 7, 1, 2}}}, \
    {{{0, 0, 4, 0}}, {{0, 4, 4, 0}}, {{1, 0, 4, 0}}, {{1, 4, 4, 0}}, \
     {{2, 0, 4, 0}}, {{2, 4, 4, 0}}, {{3, 0, 4, 0}}, {{3, 4, 4, 0}}}, \
    {{{0, 0, 5, 0}}, {{1, 0, 5, 0}}, {{0, 5, 3, 0}, {1, 5, 2, 3}}, \
     {{2, 0, 5, 0}}, {{3, 0, 5, 0}}, {{2, 5, 3, 0}, {3, 5, 2, 3}}, \
     {{4, 0, 5, 0}}, {{4, 5, 3, 0}, {1, 7, 1, 3}, {3, 7, 1, 4}}}, \
    {{{0, 0, 6, 0}}, {{1, 0, 6, 0}}, {{2, 0, 6, 0}}, {{0, 6, 2, 0}, {1, 6, 2, 2}, {2, 6, 2, 4}}, \
     {{3, 0, 6, 0}}, {{4, 0, 6, 0}}, {{5, 0, 6, 0}}, {{3, 6, 2, 0}, {4, 6, 2, 2}, {5, 6, 2, 4}}}, \
}
/* clang-format on */

#endif
