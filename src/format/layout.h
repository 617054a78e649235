/* The one formula that covers every format. A weight is
 *
 *     unit * (scale * (value - zero - zero point) + minimum)
 *
 * where the value is a float, a code, or a code's entry in a table. `unit` and `zero` are constants
 * of the format. A group of neighbouring columns shares the scale and the offset, which is a zero
 * point or a minimum.
 *
 * With two levels of scales, as in GGUF's K-quants, a group's scale and minimum are small integers.
 * They are multiplied by the f16 values d and m of its super-block of 256 columns. */
#ifndef MK_FORMAT_LAYOUT_H
#define MK_FORMAT_LAYOUT_H

#include "base/numbers.h"
#include "format/constants.h"
#include <stdbool.h>

struct mk_layout {
    enum mk_values values;
    int bits;            /* of a code */
    const int8_t *table; /* 16 values by code, or NULL */
    /* If the table's values are not whole numbers, these are the true ones, and only the integer
     * kernels use the rounded ones. */
    const float *exact_table;
    int largest;
    int64_t group; /* columns that share a scale */
    enum mk_scaling scaling;
    enum mk_offset offset;
    float zero, unit;
};

/* One row, or one block of it, split into codes and scales. Nothing is converted, so nothing is
 * lost. */
struct mk_row {
    uint8_t *codes;         /* a byte each, or the float's own bytes */
    uint8_t *scales;        /* one per group */
    uint8_t *offsets;       /* one per group */
    uint16_t *super_scales; /* d and m of each super-block */
};

static inline bool mk_is_integer(const struct mk_layout *layout) {
    return layout->values <= MK_SIGNED;
}

static inline int64_t mk_code_bytes(const struct mk_layout *layout) {
    return (layout->bits + 7) / 8;
}

static inline int64_t mk_scale_bytes(enum mk_scaling scaling) {
    if (scaling == MK_SCALE_NONE) return 0;
    if (scaling == MK_SCALE_F32) return 4;
    return scaling == MK_SCALE_F16 || scaling == MK_SCALE_BF16 ? 2 : 1;
}

static inline int64_t mk_offset_bytes(const struct mk_layout *layout) {
    if (layout->offset == MK_OFFSET_NONE) return 0;
    return layout->offset == MK_OFFSET_MINIMUM ? mk_scale_bytes(layout->scaling) : 1;
}

/* Returns how many scales a super-block has: none, d, or d and m. */
static inline int64_t mk_super_scale_count(enum mk_scaling scaling) {
    return (scaling >= MK_SCALE_SUB_I8) + (scaling >= MK_SCALE_SUB_U8);
}

static inline bool mk_is_two_level(const struct mk_layout *layout) {
    return mk_super_scale_count(layout->scaling) > 0;
}

struct mk_affine {
    float scale, zero, minimum; /* weight / unit = scale * (value - zero) + minimum */
};

/* Decodes a group's stored scale and offset. */
struct mk_affine mk_group_affine(const struct mk_layout *layout, const uint8_t *scale,
                                 const uint8_t *offset, const uint16_t super_scales[2]);

/* Loads a number that is stored in one of the one-level scalings. */
float mk_load_scale(enum mk_scaling scaling, const uint8_t *bytes);

static inline float mk_code_value(const struct mk_layout *layout, const uint8_t *code) {
    switch (layout->values) {
    case MK_FLOAT32: return mk_load_f32(code);
    case MK_FLOAT16: return mk_from_f16(mk_load_u16(code));
    case MK_BFLOAT16: return mk_from_bf16(mk_load_u16(code));
    case MK_FLOAT8: return mk_from_e4m3(*code);
    default:
        if (layout->exact_table) return layout->exact_table[*code];
        return (float)(layout->table ? layout->table[*code] : (int8_t)*code);
    }
}

/* Decodes a row. `groups` gives each column's group, or is NULL if groups are contiguous. */
void mk_decode_row(const struct mk_layout *layout, const struct mk_row *row, const int32_t *groups,
                   int64_t columns, float *weights);

#endif
