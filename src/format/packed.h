/* The compute layout: rows in lanes.
 *
 * A panel is 16 rows, a K-block 32 columns of it, and a quad 4 columns. An unpacked quad is 64
 * bytes, four for each row in turn, so a kernel multiplies it by four broadcast activations with no
 * shuffle and no horizontal sum.
 *
 * A K-block's bytes are dealt out over several planes, each running through all K-blocks and
 * panels, because a core reads several streams from memory faster than one.
 *   - Codes of up to 6 bits: one 64-byte line a plane, whose bits mk_code_piece() deals out.
 *   - Bytes and floats: four planes of two quads. Floats go column by column, but bf16 and FP8 in
 * pairs of columns, which shifts and masks take apart.
 *
 * The scales are a stream of their own. For each panel and group: 16 scales, then 16 offsets. With
 * two levels, 16 d and 16 m precede the groups of each MK_SUPERBLOCK columns. */
#ifndef MK_FORMAT_PACKED_H
#define MK_FORMAT_PACKED_H

#include "base/arena.h"
#include "base/error.h"
#include "format/layout.h"

/* What integer kernels are specialised for, fastest first: X(name, bits, table, span, chain).
 * A span is the columns that one scale is applied to. A chain is how many quads can be summed in 16
 * bits, and 0 marks signed values. */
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
    X(s8_32, 8, false, 32, 0) X(s8_16, 8, false, 16, 0) X(signed_table4_32, 4, true, 32, 0)

/* The same for two levels of scales, where the span is the group. */
#define MK_TWO_LEVEL_VARIANTS(X)                                                                   \
    MK_UNSIGNED_TWO_LEVEL_VARIANTS(X) X(sub_signed_table4_32, 4, true, 32, 0)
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
    X(sub_table4_32, 4, true, 32, 1)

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
    float factor; /* of every weight, the layout's unit included */

    /* If reordered, for each packed column, the matrix's column or -1. The order brings a group's
     * columns together and pads groups of an awkward size. */
    bool reordered;
    int32_t *column_order;
};

static inline int mk_plane_count(int bits) { return bits < 8 ? bits : 4; }

/* A K-block's bytes in each plane. */
static inline int64_t mk_kblock_bytes(int bits) {
    return (int64_t)MK_LINE * bits / mk_plane_count(bits);
}

/* From a K-block's start to one of its quads, for bytes and floats. */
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

/* Columns of floats that lie together for each row. */
static inline int mk_lane_columns(enum mk_values values) {
    return values == MK_BFLOAT16 || values == MK_FLOAT8 ? 2 : 1;
}

static inline const uint8_t *mk_kblock_codes(const struct mk_packed *w, int64_t panel,
                                             int64_t kblock) {
    return w->codes + (panel * w->kblocks + kblock) * mk_kblock_bytes(w->layout.bits);
}

/* How far ahead of their work kernels fetch each plane. */
enum { MK_PREFETCH_BYTES = 512 };

/* Fetches what a kernel starting at this panel would have fetched had it been running. */
static inline void mk_prefetch_panel(const struct mk_packed *w, int64_t panel) {
    for (int64_t at = 0; at < MK_PREFETCH_BYTES; at += MK_LINE) {
        __builtin_prefetch(w->scales + panel * w->panel_scale_bytes + at);
        for (int plane = 0; plane < mk_plane_count(w->layout.bits); plane++)
            __builtin_prefetch(mk_kblock_codes(w, panel, 0) + plane * w->plane_stride + at);
    }
}

/* Where a panel's scales lie. */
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
};

/* Fills in `packed` and takes its memory from `arena`. A scattered request never takes less than
 * the same one unscattered. */
void mk_packed_place(struct mk_packed *packed, const struct mk_pack_request *request,
                     struct mk_arena *arena);

/* Refuses integer weights that no kernel variant can multiply. */
moekit_status mk_packed_check(const struct mk_packed *packed, moekit_error *error);

/* Zeroes the rows that pad the last panel, since a slot may have been another matrix's. Call it
 * before packing any. */
void mk_pack_padding(const struct mk_packed *packed);

/* Fills the column order from each column's group and place in it, or for runs of `group` columns
 * if `groups` is NULL. */
void mk_pack_column_order(const struct mk_packed *packed, const int32_t *groups,
                          const int32_t *places, int64_t group);

/* `row` must be zero past the matrix's last column. `spare` has room for a packed row's codes. */
void mk_pack_row(const struct mk_packed *packed, int64_t index, const struct mk_row *row,
                 uint8_t *spare);

#endif
