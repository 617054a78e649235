/* Converts stored scales to f32, so that one kernel serves every format of scale. */
#ifndef MK_KERNELS_VECTOR_TERMS_H
#define MK_KERNELS_VECTOR_TERMS_H

#include "kernels/vector/vector.h"

/* The two terms that decode one span of a panel: weight / unit = scale * value + minimum. */
struct terms {
    mk_floats scales[MK_PARTS], minimums[MK_PARTS];
};

MK_INLINE mk_floats widen_scales(enum mk_scaling scaling, const uint8_t *bytes, int64_t part) {
    switch (scaling) {
    case MK_SCALE_F32: return mk_load_floats(bytes + part * MK_VECTOR_BYTES);
    case MK_SCALE_F16: return mk_widen_f16(mk_load_halves(bytes, part), part);
    case MK_SCALE_BF16: return (mk_floats)(mk_widen_u16(mk_load_halves(bytes, part), part) << 16);
    case MK_SCALE_E8M0:
        return mk_at_least(0x1p-127F, (mk_floats)((mk_words)mk_widen_u8(bytes, part) << 23));
    case MK_SCALE_E4M3: {
        mk_halves halves = mk_e4m3_halves(mk_widen_u8_to_halves(bytes, part) << 8);
        return mk_widen_f16(halves | ((halves & INT16_MAX) == 0x3F80), part) * 256; /* keeps NaN */
    }
    case MK_SCALE_SUB_I8: return mk_to_floats(mk_widen_i8(bytes, part));
    default: return mk_to_floats(mk_widen_u8(bytes, part));
    }
}

/* Converts one group's record of scales. `d` and `m` are the super-block's scales, with m
 * negated. */
MK_INLINE void widen_record(enum mk_scaling scaling, enum mk_offset offset, const uint8_t *record,
                            int64_t part, mk_floats d, mk_floats m, mk_floats minus_zero,
                            struct terms *terms) {
    const uint8_t *offsets = record + MK_PANEL * mk_scale_bytes(scaling);
    mk_floats scale;
    mk_floats minimum;
    if (scaling == MK_SCALE_SUB_U4) {
        scale = d * mk_to_floats(mk_widen_u8(record, part) & 15);
        minimum = m * mk_to_floats(mk_widen_u8(record, part) >> 4);
    } else if (scaling == MK_SCALE_SUB_U8) {
        scale = d * widen_scales(scaling, record, part);
        minimum = m * widen_scales(scaling, offsets, part);
    } else {
        scale = widen_scales(scaling, record, part);
        if (scaling == MK_SCALE_SUB_I8) scale *= d;
        if (offset == MK_OFFSET_ZERO_POINT) minus_zero -= mk_to_floats(mk_widen_u8(offsets, part));
        minimum = offset == MK_OFFSET_MINIMUM
                      ? mk_fma(scale, minus_zero, widen_scales(scaling, offsets, part))
                      : scale * minus_zero;
    }
    terms->scales[part] = scale;
    terms->minimums[part] = minimum;
}

/* `count` spans of `columns` columns each. `zero` is subtracted from their values. */
struct spans {
    int64_t columns, count;
    float zero;
};

MK_INLINE void widen_records(enum mk_scaling scaling, enum mk_offset offset, int64_t group,
                             struct mk_scale_cursor *cursor, struct spans spans,
                             struct terms *restrict terms) {
    const uint8_t *record = cursor->record;
    int64_t left = cursor->columns_left;
    int64_t record_bytes =
        MK_PANEL * (mk_scale_bytes(scaling) +
                    mk_offset_bytes(&(struct mk_layout){.scaling = scaling, .offset = offset}));
    mk_floats super_scales[2][MK_PARTS] = {0};
    for (int64_t i = 0; i < mk_super_scale_count(scaling);
         i++, record += MK_PANEL * sizeof(uint16_t)) {
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++)
            super_scales[i][part] = widen_scales(MK_SCALE_F16, record, part);
    }
    for (int64_t i = 0; i < spans.count; i++) {
        __builtin_prefetch(record + MK_AHEAD_BYTES);
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++)
            widen_record(scaling, offset, record, part, super_scales[0][part],
                         -super_scales[1][part], mk_splat(-spans.zero), terms + i);
        left -= spans.columns;
        if (left == 0) {
            left = group;
            record += record_bytes;
        }
    }
    *cursor = (struct mk_scale_cursor){record, left};
}

/* Loads the terms of the next spans. With two levels of scales, each call must take one
 * super-block. */
static void next_terms(const struct mk_layout *layout, struct mk_scale_cursor *cursor,
                       struct spans spans, struct terms *terms) {
#define NEXT(scaling, offset) widen_records(scaling, offset, layout->group, cursor, spans, terms)
#define WITH_ANY_OFFSET(scaling)                                                                   \
    if (layout->offset == MK_OFFSET_NONE) NEXT(scaling, MK_OFFSET_NONE);                           \
    else if (layout->offset == MK_OFFSET_MINIMUM) NEXT(scaling, MK_OFFSET_MINIMUM);                \
    else NEXT(scaling, MK_OFFSET_ZERO_POINT)
    switch (layout->scaling) {
    case MK_SCALE_NONE: break;
    case MK_SCALE_F32: WITH_ANY_OFFSET(MK_SCALE_F32); break;
    case MK_SCALE_F16: WITH_ANY_OFFSET(MK_SCALE_F16); break;
    case MK_SCALE_BF16: WITH_ANY_OFFSET(MK_SCALE_BF16); break;
    case MK_SCALE_E8M0: WITH_ANY_OFFSET(MK_SCALE_E8M0); break;
    case MK_SCALE_E4M3: WITH_ANY_OFFSET(MK_SCALE_E4M3); break;
    case MK_SCALE_SUB_I8: NEXT(MK_SCALE_SUB_I8, MK_OFFSET_NONE); break;
    case MK_SCALE_SUB_U8: NEXT(MK_SCALE_SUB_U8, MK_OFFSET_MINIMUM); break;
    case MK_SCALE_SUB_U4: NEXT(MK_SCALE_SUB_U4, MK_OFFSET_NONE); break;
    }
}

/* Loads the terms of the super-block that starts at `kblock`, one for each `span` columns. FP8 is
 * converted divided by 256, so its scales are multiplied by that. */
static inline void load_terms(const struct mk_packed *w, struct mk_scale_cursor *cursor,
                              int64_t kblock, uint32_t span, struct terms *terms) {
    if (w->layout.scaling == MK_SCALE_NONE) return;
    uint32_t columns = (uint32_t)mk_min(MK_SUPER_KBLOCKS, w->kblocks - kblock) * MK_KBLOCK;
    int64_t count = (columns + span - 1) / span;
    next_terms(&w->layout, cursor, (struct spans){span, count, w->layout.zero}, terms);
    for (int64_t i = 0; w->layout.values == MK_FLOAT8 && i < count; i++)
        for (int part = 0; part < MK_PARTS; part++) terms[i].scales[part] *= 256;
}

#endif
