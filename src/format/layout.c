#include "format/layout.h"

float mk_load_scale(enum mk_scaling scaling, const uint8_t *bytes) {
    switch (scaling) {
    case MK_SCALE_F32: return mk_load_f32(bytes);
    case MK_SCALE_F16: return mk_from_f16(mk_load_u16(bytes));
    case MK_SCALE_BF16: return mk_from_bf16(mk_load_u16(bytes));
    case MK_SCALE_E8M0: return mk_from_e8m0(*bytes);
    case MK_SCALE_E4M3: return mk_from_e4m3(*bytes);
    default: return 1;
    }
}

struct mk_affine mk_group_affine(const struct mk_layout *layout, const uint8_t *scale,
                                 const uint8_t *offset, const uint16_t super_scales[2]) {
    struct mk_affine affine = {.zero = layout->zero};
    switch (layout->scaling) {
    case MK_SCALE_SUB_I8:
        affine.scale = mk_from_f16(super_scales[0]) * (float)(int8_t)*scale;
        break;
    case MK_SCALE_SUB_U8:
        affine.scale = mk_from_f16(super_scales[0]) * (float)*scale;
        affine.minimum = -mk_from_f16(super_scales[1]) * (float)*offset;
        break;
    case MK_SCALE_SUB_U4:
        affine.scale = mk_from_f16(super_scales[0]) * (float)(*scale & 15);
        affine.minimum = -mk_from_f16(super_scales[1]) * (float)(*scale >> 4);
        break;
    default:
        affine.scale = mk_load_scale(layout->scaling, scale);
        if (layout->offset == MK_OFFSET_MINIMUM)
            affine.minimum = mk_load_scale(layout->scaling, offset);
        if (layout->offset == MK_OFFSET_ZERO_POINT) affine.zero += (float)*offset;
    }
    return affine;
}

MK_INLINE void decode_as(enum mk_values values, const struct mk_layout *layout, int64_t bytes,
                         struct mk_affine affine, const uint8_t *restrict codes, int64_t count,
                         float *restrict weights) {
    const struct mk_layout kind = {
        .values = values, .table = layout->table, .exact_table = layout->exact_table};
    float unit = layout->unit;
    for (int64_t i = 0; i < count; i++)
        weights[i] =
            unit * (affine.scale * (mk_code_value(&kind, codes + i * bytes) - affine.zero) +
                    affine.minimum);
}

void mk_decode_row(const struct mk_layout *layout, const struct mk_row *row, const int32_t *groups,
                   int64_t columns, float *weights) {
    int64_t run = groups ? 1 : layout->group;
    for (int64_t first = 0; first < columns; first += run) {
        int64_t group = groups ? groups[first] : first / run;
        struct mk_affine affine =
            mk_group_affine(layout, row->scales + group * mk_scale_bytes(layout->scaling),
                            row->offsets + group * mk_offset_bytes(layout),
                            row->super_scales + first / MK_SUPERBLOCK * 2);
        /* Each type of value has its own loop, since quantising at load spends most of its time
         * here. */
#define DECODE(values, bytes)                                                                      \
    decode_as(values, layout, bytes, affine, row->codes + first * (bytes),                         \
              mk_min(run, columns - first), weights + first)
        switch (layout->values) {
        case MK_FLOAT32: DECODE(MK_FLOAT32, 4); break;
        case MK_FLOAT16: DECODE(MK_FLOAT16, 2); break;
        case MK_BFLOAT16: DECODE(MK_BFLOAT16, 2); break;
        case MK_FLOAT8: DECODE(MK_FLOAT8, 1); break;
        default: DECODE(MK_SIGNED, 1);
        }
    }
}
