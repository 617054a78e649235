/* The packed layout, in which kernels read every format. docs/architecture.md has a picture.
 *
 * A panel is 16 rows. Along its columns, a quad is 4 columns, a K-block 32 and a super-block 256.
 * An unpacked quad is 64 bytes, four for each row in turn. Each row thus has its own 32-bit vector
 * lane, and a kernel multiplies the quad by four broadcast activations with no shuffle and no
 * horizontal sum.
 *
 * A K-block's bytes are divided among several arrays, called planes, because a core reads several
 * streams from memory faster than one. Each plane runs through all K-blocks and panels.
 * - Codes of up to 6 bits have one plane per bit, with 64 bytes per K-block. mk_code_piece() says
 *   which bits belong to which quad.
 * - Bytes and floats have four planes of two quads each. Floats go column by column, except that
 *   bf16 and FP8 go in pairs of columns, which a shift and a mask separate.
 *
 * The scales are an array of their own. Each group of a panel has a record of 16 scales and then 16
 * offsets. With two levels of scales, the records of each super-block are preceded by 16 d and 16
 * m.
 *
 * Packed files store these bytes, and every later release must open them. Where the parts of a
 * matrix lie may change, since a file records that. The bytes within a part may not: a new
 * arrangement must come beside this one, with a new MK_LAYOUT_VERSION. */
#ifndef MK_FORMAT_PACKED_H
#define MK_FORMAT_PACKED_H

#include "base/arena.h"
#include "base/error.h"
#include "format/codebook.h"

enum { MK_LAYOUT_VERSION = 1 };

/* The kernel variants that integer kernels are compiled for, fastest first, as X(name, bits, table,
 * span, chain). A span is the columns that are summed before a scale is applied. A chain is how
 * many quads can be summed in 16 bits without overflow, and a chain of 0 marks signed values. */
#define MK_ONE_LEVEL_VARIANTS(X) MK_UNSIGNED_ONE_LEVEL_VARIANTS(X) MK_SIGNED_VARIANTS(X)
#define MK_UNSIGNED_ONE_LEVEL_VARIANTS(X)                                                          \
    X(u2_16, 2, false, 16, 4)                                                                      \
    X(u3_16, 3, false, 16, 4)                                                                      \
    X(u4_32, 4, false, 32, 8)                                                                      \
    X(u4_16, 4, false, 16, 4)                                                                      \
    X(u5_32, 5, false, 32, 4)                                                                      \
    X(u5_16, 5, false, 16, 4)                                                                      \
    X(u6_16, 6, false, 16, 2)                                                                      \
    X(small_table4_32, 4, true, 32, 4)                                                             \
    X(small_table4_16, 4, true, 16, 4)
#define MK_SIGNED_VARIANTS(X)                                                                      \
    X(s8_32, 8, false, 32, 0)                                                                      \
    X(s8_16, 8, false, 16, 0)                                                                      \
    X(signed_table4_32, 4, true, 32, 0) X(signed_table4_16, 4, true, 16, 0)

/* The same for two levels of scales, where the span equals the group size. */
#define MK_TWO_LEVEL_VARIANTS(X)                                                                   \
    MK_UNSIGNED_TWO_LEVEL_VARIANTS(X)                                                              \
    X(sub_signed_table4_32, 4, true, 32, 0) X(sub_s8_16, 8, false, 16, 0)
#define MK_UNSIGNED_TWO_LEVEL_VARIANTS(X)                                                          \
    X(sub_u2_32, 2, false, 32, 8)                                                                  \
    X(sub_u2_16, 2, false, 16, 4)                                                                  \
    X(sub_u3_16, 3, false, 16, 4)                                                                  \
    X(sub_u4_32, 4, false, 32, 8)                                                                  \
    X(sub_u5_32, 5, false, 32, 4)                                                                  \
    X(sub_u6_16, 6, false, 16, 2)                                                                  \
    X(sub_small_table3_16, 3, true, 16, 4)                                                         \
    X(sub_table3_32, 3, true, 32, 1)                                                               \
    X(sub_table3_16, 3, true, 16, 1)                                                               \
    X(sub_table4_32, 4, true, 32, 1)                                                               \
    X(sub_table4_16, 4, true, 16, 1)

struct mk_variant {
    int bits;
    bool table;
    int span, chain;
    bool two_level;
};

#define MK_VARIANT_ID(name, ...) mk_variant_##name,
enum mk_variant_id {
    MK_ONE_LEVEL_VARIANTS(MK_VARIANT_ID) MK_TWO_LEVEL_VARIANTS(MK_VARIANT_ID) MK_VARIANT_COUNT,
    MK_NO_VARIANT
};

extern const struct mk_variant mk_variants[MK_VARIANT_COUNT];

struct mk_packed {
    struct mk_layout layout;    /* its group counts packed columns, and is a multiple of 16 */
    enum mk_variant_id variant; /* MK_NO_VARIANT for floats, and if none fits */
    int64_t rows, columns, panels, kblocks;
    int64_t plane_stride, panel_scale_bytes;
    uint8_t *codes, *scales;
    float *bias;  /* [panels * MK_PANEL] or NULL */
    float factor; /* multiplies every weight; includes the layout's unit */

    /* If the columns are reordered, `column_order` gives each packed column's original column, or
     * -1 for padding. The order brings each group's columns together, and pads groups to a multiple
     * of 16. */
    bool reordered;
    int32_t *column_order;

    /* If a codebook type is indexed, its codes and scales are as codebook.h describes them, and the
     * layout and the variant are those of its expanded form. No matmul kernel can read it. */
    enum mk_codebook_id codebook;
    bool indexed;
};

static inline int mk_plane_count(int bits) { return bits < 8 ? bits : 4; }

/* Returns the bytes that a K-block has in each plane. */
static inline int64_t mk_kblock_bytes(int bits) {
    return (int64_t)MK_LINE * bits / mk_plane_count(bits);
}

/* Returns the offset from a K-block's start to one of its quads, for bytes and floats. */
static inline int64_t mk_wide_quad_offset(int64_t plane_stride, int bits, int64_t quad) {
    return quad / 2 * plane_stride + quad % 2 * MK_LINE * bits / 8;
}

MK_INLINE struct mk_piece mk_code_piece(int bits, int quad, int index) {
    static const struct mk_piece pieces[5][MK_QUADS][MK_PIECES] = MK_CODE_PIECES;
    return pieces[bits - 2][quad][index];
}

/* Moves `width` bits of each of a word's four bytes, and clears the others. */
static inline uint32_t mk_move_bits(uint32_t word, int from, int width, int to) {
    return (word >> from & 0x01010101U * ((1U << width) - 1)) << to;
}

/* Returns how many neighbouring columns of one row are stored together, for float weights. */
static inline int mk_lane_columns(enum mk_values values) {
    return values == MK_BFLOAT16 || values == MK_FLOAT8 ? 2 : 1;
}

static inline const uint8_t *mk_kblock_codes(const struct mk_packed *w, int64_t panel,
                                             int64_t kblock) {
    return w->codes + (panel * w->kblocks + kblock) * mk_kblock_bytes(w->layout.bits);
}

/* Where a super-block of an indexed matrix begins. */
struct mk_index_place {
    uint8_t *lines, *scales;
};

static inline struct mk_index_place mk_index_place(const struct mk_packed *w, int64_t panel,
                                                   int64_t superblock) {
    struct mk_codebook book = mk_codebook(w->codebook);
    int64_t index = panel * (w->columns / MK_SUPERBLOCK) + superblock;
    return (struct mk_index_place){w->codes + index * mk_index_lines(book).end * MK_LINE,
                                   w->scales + index * (MK_D_BYTES + mk_nibble_bytes(book))};
}

/* Says whether the scale stays the same within each run of this many columns. */
static inline bool mk_scales_cover(const struct mk_packed *w, int64_t columns) {
    return w->layout.group % columns == 0 || w->layout.group >= w->kblocks * MK_KBLOCK;
}

/* How far ahead of their work kernels prefetch each plane. */
enum { MK_PREFETCH_BYTES = 512 };

/* Indices are one stream where other layouts have several, so it is fetched further ahead. */
enum { MK_INDEX_PREFETCH_BYTES = 3072 };

/* Prefetches the start of a panel, which a kernel's own prefetching is too late for. */
static inline void mk_prefetch_panel(const struct mk_packed *w, int64_t panel) {
    if (w->indexed) {
        struct mk_index_place place = mk_index_place(w, panel, 0);
        for (int64_t at = 0; at < MK_INDEX_PREFETCH_BYTES; at += MK_LINE)
            __builtin_prefetch(place.lines + at);
        for (int64_t at = 0; at < MK_PREFETCH_BYTES; at += MK_LINE)
            __builtin_prefetch(place.scales + at);
        return;
    }
    for (int64_t at = 0; at < MK_PREFETCH_BYTES; at += MK_LINE) {
        __builtin_prefetch(w->scales + panel * w->panel_scale_bytes + at);
        for (int plane = 0; plane < mk_plane_count(w->layout.bits); plane++)
            __builtin_prefetch(mk_kblock_codes(w, panel, 0) + plane * w->plane_stride + at);
    }
}

/* Offsets into a panel's scales, for one group. */
struct mk_scale_place {
    int64_t super_scales, scales, offsets;
};

static inline struct mk_scale_place mk_group_place(const struct mk_layout *layout, int64_t group) {
    int64_t scales = MK_PANEL * mk_scale_bytes(layout->scaling);
    int64_t record = scales + MK_PANEL * mk_offset_bytes(layout);
    int64_t header = mk_super_scale_count(layout->scaling) * MK_PANEL * 2;
    int64_t super = header ? group * layout->group / MK_SUPERBLOCK : 0;
    int64_t at = (super + 1) * header + group * record;
    return (struct mk_scale_place){super * (header + MK_SUPERBLOCK / layout->group * record), at,
                                   at + scales};
}

struct mk_pack_request {
    struct mk_layout layout;
    int64_t rows, columns;
    bool scattered; /* groups are not runs of neighbouring columns */
    bool has_bias;
    enum mk_codebook_id codebook;
    bool indexed; /* only with a codebook */
};

/* Fills in `packed` and takes its memory from `arena`. Setting `scattered` never makes a matrix
 * smaller, so memory that is planned with it is enough either way. */
void mk_packed_place(struct mk_packed *packed, const struct mk_pack_request *request,
                     struct mk_arena *arena);

enum mk_packed_part {
    MK_PACKED_CODES,
    MK_PACKED_SCALES,
    MK_PACKED_BIAS,
    MK_PACKED_ORDER,
    MK_PACKED_PARTS
};

/* Where a matrix's parts lie within its run of bytes. A matrix is moved by copying the run and
 * attaching these to the copy. */
struct mk_packed_offsets {
    int64_t parts[MK_PACKED_PARTS]; /* -1 for a part that it lacks */
    int64_t plane_stride;
};

struct mk_packed_offsets mk_packed_offsets(const struct mk_packed *packed, const uint8_t *run);

/* Says whether offsets from an untrusted file give the placed matrix all its parts, aligned and
 * within a run of `bytes`. */
bool mk_packed_offsets_fit(const struct mk_packed *packed, bool has_bias,
                           const struct mk_packed_offsets *offsets, int64_t bytes);

/* Points a placed matrix at a run of bytes that was packed elsewhere. */
void mk_packed_attach(struct mk_packed *packed, bool has_bias,
                      const struct mk_packed_offsets *offsets, uint8_t *run);

/* A variant for one level of scales can also take two, multiplied together, and then gives each
 * K-block of activations a scale of its own. Returns such a variant if one fits, and otherwise the
 * matrix's own. */
enum mk_variant_id mk_fine_variant(const struct mk_packed *packed);

/* Refuses integer weights that no kernel variant can multiply. */
moekit_status mk_packed_check(const struct mk_packed *packed, moekit_error *error);

/* Zeroes the rows that pad the last panel, since the buffer may have held another matrix. Call it
 * before packing any row. */
void mk_pack_padding(const struct mk_packed *packed);

/* Fills the column order from each column's group and its index in that group. If `groups` is NULL,
 * the groups are runs of `group` columns. */
void mk_pack_column_order(const struct mk_packed *packed, const int32_t *groups,
                          const int32_t *places, int64_t group);

/* Packs one row. `row` must be zero past the matrix's last column, and `spare` must have room for a
 * packed row's codes. */
void mk_pack_row(const struct mk_packed *packed, int64_t index, const struct mk_row *row,
                 uint8_t *spare);

/* The reverse, for 4-bit codes in their own order with scales of MK_SCALE_SUB_U8. */
void mk_unpack_int4_row(const struct mk_packed *packed, int64_t index, const struct mk_row *row);

/* Packs one row of an indexed matrix, straight from its stored blocks. */
struct mk_format;
void mk_pack_indexed_row(const struct mk_packed *packed, int64_t index,
                         const struct mk_format *format, const uint8_t *blocks);

#endif
