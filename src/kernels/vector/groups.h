/* Loads the scales of a super-block with two levels of scales, keeping the groups' scales as small
 * integers. With `dot` a group's integer dot product, a token's sum over the super-block is
 *
 *     x.scale * (d * sum of (scale * dot)  +  m * sum of (minimum * the sum of x's codes)) */
#ifndef MK_KERNELS_VECTOR_GROUPS_H
#define MK_KERNELS_VECTOR_GROUPS_H

#include "kernels/vector/dots.h"
#include "kernels/vector/terms.h"

/* How the second sum, that of the minimums, is added. */
enum offsets {
    NO_OFFSETS,
    WHOLE_OFFSETS, /* m equals d, so it is added to the first as an integer */
    FLOAT_OFFSETS,
};

struct groups {
    enum offsets offsets;
    int64_t span; /* columns that share a minimum */
    mk_floats d[MK_PARTS], m[MK_PARTS];
    mk_ints scales[MK_SUPERBLOCK / 16][MK_PARTS];     /* integers, or the bits of floats */
    mk_shorts minimums[MK_SUPERBLOCK / 32][MK_PARTS]; /* of two groups per lane */
};

/* How many groups a super-block has, and the form in which the kernel wants them. */
struct group_request {
    int64_t count;
    float zero;
    enum offsets offsets;
    bool as_floats;
};

/* Of the layouts with two levels, only those with signed scales have a zero. */
static enum offsets offsets_for(const struct mk_layout *layout, float zero, bool as_floats) {
    if (layout->scaling != MK_SCALE_SUB_I8) return FLOAT_OFFSETS;
    if (zero == 0) return NO_OFFSETS;
    return !as_floats && zero == (float)(int)zero ? WHOLE_OFFSETS : FLOAT_OFFSETS;
}

MK_INLINE void widen_group(enum mk_scaling scaling, const uint8_t *record, int64_t part,
                           mk_ints *scale, mk_ints *minimum) {
    if (scaling == MK_SCALE_SUB_I8) {
        *scale = *minimum = mk_widen_i8(record, part);
    } else if (scaling == MK_SCALE_SUB_U8) {
        *scale = mk_widen_u8(record, part);
        *minimum = mk_widen_u8(record + MK_PANEL, part);
    } else {
        *scale = mk_widen_u8(record, part) & 15;
        *minimum = mk_widen_u8(record, part) >> 4;
    }
}

/* Puts a scale in the form that mk_add_product() takes. */
MK_INLINE mk_ints as_factor(enum mk_scaling scaling, mk_ints scale) {
    return MK_FACTOR_BITS == 16 && scaling == MK_SCALE_SUB_I8 ? scale & UINT16_MAX : scale;
}

MK_INLINE const uint8_t *widen_groups(enum mk_scaling scaling, bool as_floats, int64_t span,
                                      struct group_request request, const uint8_t *record,
                                      struct groups *restrict groups) {
    int64_t record_bytes = scaling == MK_SCALE_SUB_U8 ? 2 * MK_PANEL : MK_PANEL;
    __builtin_prefetch(record + MK_AHEAD_BYTES);
    MK_UNROLL
    for (int part = 0; part < MK_PARTS; part++) {
        groups->d[part] = widen_scales(MK_SCALE_F16, record, part);
        groups->m[part] = scaling == MK_SCALE_SUB_I8
                              ? groups->d[part] * -request.zero
                              : -widen_scales(MK_SCALE_F16, record + 2 * MK_PANEL, part);
    }
    record += mk_super_scale_count(scaling) * MK_PANEL * 2;
    uint16_t factor = request.offsets == WHOLE_OFFSETS ? (uint16_t)(int)-request.zero : 1;
    /* A short super-block repeats its last group. The activations there are zeros, so it adds
     * nothing. */
    for (int64_t group = 0; group * span < MK_SUPERBLOCK; group += 2) {
        const uint8_t *records[2] = {record + mk_min(group, request.count - 1) * record_bytes,
                                     record + mk_min(group + 1, request.count - 1) * record_bytes};
        __builtin_prefetch(records[1] + MK_AHEAD_BYTES);
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) {
            mk_ints minimums[2];
            MK_UNROLL
            for (int i = 0; i < 2; i++) {
                mk_ints scale;
                widen_group(scaling, records[i], part, &scale, &minimums[i]);
                groups->scales[group + i][part] =
                    as_floats ? (mk_ints)mk_to_floats(scale) : as_factor(scaling, scale);
            }
            mk_shorts pair = mk_pair(minimums[0], minimums[1]);
            groups->minimums[group / 2][part] = scaling == MK_SCALE_SUB_I8 ? pair * factor : pair;
        }
    }
    return record + request.count * record_bytes;
}

/* A shortcut for a whole super-block of Q4_K's scales, inline and with every size a constant. */
MK_INLINE void next_byte_groups(struct mk_scale_cursor *cursor, struct groups *groups) {
    struct group_request request = {MK_SUPER_KBLOCKS, 0, FLOAT_OFFSETS, false};
    groups->offsets = FLOAT_OFFSETS;
    groups->span = MK_KBLOCK;
    cursor->record =
        widen_groups(MK_SCALE_SUB_U8, false, MK_KBLOCK, request, cursor->record, groups);
}

static void next_groups(const struct mk_layout *layout, struct mk_scale_cursor *cursor,
                        struct group_request request, struct groups *groups) {
#define WIDEN(scaling)                                                                             \
    (MK_FACTOR_BITS == 16 && request.as_floats                                                     \
         ? widen_groups(scaling, true, layout->group, request, cursor->record, groups)             \
         : widen_groups(scaling, false, layout->group, request, cursor->record, groups))
    groups->offsets = request.offsets;
    groups->span = layout->group;
    if (layout->scaling == MK_SCALE_SUB_I8) cursor->record = WIDEN(MK_SCALE_SUB_I8);
    else if (layout->scaling == MK_SCALE_SUB_U8) cursor->record = WIDEN(MK_SCALE_SUB_U8);
    else cursor->record = WIDEN(MK_SCALE_SUB_U4);
}

#endif
