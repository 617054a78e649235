#include "format/packed.h"

#include "format/format.h"

#define ONE_LEVEL(name, ...) {__VA_ARGS__, false},
#define TWO_LEVEL(name, ...) {__VA_ARGS__, true},
const struct mk_variant mk_variants[] = {MK_ONE_LEVEL_VARIANTS(ONE_LEVEL)
                                             MK_TWO_LEVEL_VARIANTS(TWO_LEVEL)};

/* Planes that would be a multiple of 4 KiB apart are shifted by this, so that they do not compete
 * for the same cache sets. */
enum { PLANE_SKEW = 9 * MK_LINE, PAGE = 4096 };

static bool variant_suits(const struct mk_variant *variant, const struct mk_layout *layout) {
    /* Each quad adds two products to a 16-bit sum, and an activation can be as large as 127. */
    bool sums_fit = layout->values == MK_SIGNED
                        ? variant->chain == 0
                        : variant->chain * 2 * layout->largest * INT8_MAX <= INT16_MAX;
    return sums_fit && variant->bits == layout->bits && variant->table == (layout->table != NULL) &&
           (variant->two_level ? layout->group == variant->span
                               : layout->group % variant->span == 0);
}

static enum mk_variant_id choose_variant(const struct mk_layout *layout, bool two_level) {
    for (int id = 0; mk_is_integer(layout) && id < MK_VARIANT_COUNT; id++)
        if (mk_variants[id].two_level == two_level && variant_suits(&mk_variants[id], layout))
            return id;
    return MK_NO_VARIANT;
}

enum mk_variant_id mk_fine_variant(const struct mk_packed *packed) {
    enum mk_variant_id id = choose_variant(&packed->layout, false);
    return id == MK_NO_VARIANT ? packed->variant : id;
}

moekit_status mk_packed_check(const struct mk_packed *packed, moekit_error *error) {
    const struct mk_layout *layout = &packed->layout;
    if (!mk_is_integer(layout) || packed->variant != MK_NO_VARIANT) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "no kernel variant takes %s %d-bit %s in groups of %" PRId64
                   " with %s of scales",
                   layout->values == MK_SIGNED ? "signed" : "unsigned", layout->bits,
                   layout->table ? "table entries" : "codes", layout->group,
                   mk_is_two_level(layout) ? "two levels" : "one level");
}

static void place_planes(struct mk_packed *packed, struct mk_arena *arena) {
    const struct mk_layout *layout = &packed->layout;
    int64_t last_group = (packed->kblocks * MK_KBLOCK - 1) / layout->group;
    packed->panel_scale_bytes =
        mk_group_place(layout, last_group).offsets + MK_PANEL * mk_offset_bytes(layout);
    int64_t plane_bytes = packed->panels * packed->kblocks * mk_kblock_bytes(layout->bits);
    int64_t skew = plane_bytes >= PAGE && plane_bytes % (PAGE / 2) == 0 ? PLANE_SKEW : 0;
    packed->plane_stride = plane_bytes + skew;
    /* The skew is reserved whether it is used or not, so that more K-blocks never need less
     * memory. */
    int64_t plane_room = plane_bytes + (plane_bytes >= PAGE ? PLANE_SKEW : 0);
    packed->codes = MK_TAKE(arena, uint8_t, plane_room * mk_plane_count(layout->bits));
    packed->scales = MK_TAKE(arena, uint8_t, packed->panels * packed->panel_scale_bytes);
}

static int64_t index_bytes(const struct mk_packed *packed, struct mk_codebook book) {
    return packed->panels * (packed->columns / MK_SUPERBLOCK) * mk_index_lines(book).end * MK_LINE;
}

static void place_indices(struct mk_packed *packed, struct mk_arena *arena) {
    struct mk_codebook book = mk_codebook(packed->codebook);
    int64_t superblocks = packed->columns / MK_SUPERBLOCK;
    packed->panel_scale_bytes = superblocks * (MK_D_BYTES + mk_nibble_bytes(book));
    packed->codes = MK_TAKE(arena, uint8_t, index_bytes(packed, book));
    packed->scales = MK_TAKE(arena, uint8_t, packed->panels * packed->panel_scale_bytes);
}

void mk_packed_place(struct mk_packed *packed, const struct mk_pack_request *request,
                     struct mk_arena *arena) {
    struct mk_layout layout = request->layout;
    int64_t groups = mk_ceil_div(request->columns, layout.group);
    bool reordered = groups > 1 && (request->scattered || layout.group % 16);
    layout.group = mk_round_up(layout.group, groups > 1 ? 16 : MK_KBLOCK);
    *packed = (struct mk_packed){
        .layout = layout,
        .rows = request->rows,
        .columns = request->columns,
        .panels = mk_ceil_div(request->rows, MK_PANEL),
        .kblocks = mk_ceil_div(reordered ? groups * layout.group : request->columns, MK_KBLOCK),
        .variant = choose_variant(&layout, mk_is_two_level(&layout)),
        .factor = layout.unit,
        .reordered = reordered,
        .codebook = request->codebook,
        .indexed = request->indexed,
    };
    if (packed->indexed) place_indices(packed, arena);
    else place_planes(packed, arena);
    if (request->has_bias) packed->bias = MK_TAKE(arena, float, packed->panels *MK_PANEL);
    if (reordered) packed->column_order = MK_TAKE(arena, int32_t, packed->kblocks * MK_KBLOCK);
}

struct mk_packed_offsets mk_packed_offsets(const struct mk_packed *packed, const uint8_t *run) {
    const void *parts[] = {packed->codes, packed->scales, packed->bias, packed->column_order};
    struct mk_packed_offsets offsets = {.plane_stride = packed->plane_stride};
    for (int part = 0; part < MK_PACKED_PARTS; part++)
        offsets.parts[part] = parts[part] ? (const uint8_t *)parts[part] - run : -1;
    return offsets;
}

bool mk_packed_offsets_fit(const struct mk_packed *packed, bool has_bias,
                           const struct mk_packed_offsets *offsets, int64_t bytes) {
    int bits = packed->layout.bits;
    int64_t stride = offsets->plane_stride;
    int64_t plane_bytes = packed->panels * packed->kblocks * mk_kblock_bytes(bits);
    if (stride < (packed->indexed ? 0 : plane_bytes) || stride > bytes || stride % MK_LINE)
        return false;
    const int64_t sizes[] = {packed->indexed ? index_bytes(packed, mk_codebook(packed->codebook))
                                             : (mk_plane_count(bits) - 1) * stride + plane_bytes,
                             packed->panels * packed->panel_scale_bytes,
                             packed->panels * MK_PANEL * (int64_t)sizeof *packed->bias,
                             packed->kblocks * MK_KBLOCK * (int64_t)sizeof *packed->column_order};
    const bool needed[] = {true, true, has_bias, packed->reordered};
    for (int part = 0; part < MK_PACKED_PARTS; part++) {
        int64_t offset = offsets->parts[part];
        if (needed[part] && (offset < 0 || offset % MK_LINE || offset > bytes - sizes[part]))
            return false;
    }
    return true;
}

void mk_packed_attach(struct mk_packed *packed, bool has_bias,
                      const struct mk_packed_offsets *offsets, uint8_t *run) {
    packed->plane_stride = offsets->plane_stride;
    packed->codes = run + offsets->parts[MK_PACKED_CODES];
    packed->scales = run + offsets->parts[MK_PACKED_SCALES];
    packed->bias = has_bias ? (float *)(run + offsets->parts[MK_PACKED_BIAS]) : NULL;
    packed->column_order =
        packed->reordered ? (int32_t *)(run + offsets->parts[MK_PACKED_ORDER]) : NULL;
}

void mk_pack_padding(const struct mk_packed *packed) {
    if (packed->rows % MK_PANEL == 0) return;
    int64_t panel = packed->panels - 1;
    int bits = packed->layout.bits;
    if (packed->indexed) {
        uint8_t *lines = mk_index_place(packed, panel, 0).lines;
        memset(lines, 0, mk_index_place(packed, panel + 1, 0).lines - lines);
    }
    for (int plane = 0; !packed->indexed && plane < mk_plane_count(bits); plane++)
        memset((uint8_t *)mk_kblock_codes(packed, panel, 0) + plane * packed->plane_stride, 0,
               packed->kblocks * mk_kblock_bytes(bits));
    memset(packed->scales + panel * packed->panel_scale_bytes, 0, packed->panel_scale_bytes);
    if (packed->bias) memset(packed->bias + panel * MK_PANEL, 0, MK_PANEL * sizeof(float));
}

void mk_pack_column_order(const struct mk_packed *packed, const int32_t *groups,
                          const int32_t *places, int64_t group) {
    for (int64_t i = 0; i < packed->kblocks * MK_KBLOCK; i++) packed->column_order[i] = -1;
    for (int32_t column = 0; column < packed->columns; column++) {
        int64_t index = groups ? groups[column] : column / group;
        int64_t place = groups ? places[column] : column % group;
        packed->column_order[index * packed->layout.group + place] = column;
    }
}

MK_INLINE void pack_narrow(const struct mk_packed *w, uint8_t *lane, const uint8_t *codes,
                           int bits) {
    int64_t stride = w->plane_stride;
    for (int64_t kblocks = w->kblocks; kblocks > 0; kblocks--, lane += MK_LINE) {
        uint32_t words[6] = {0};
#pragma GCC unroll 8
        for (int quad = 0; quad < MK_QUADS; quad++, codes += MK_QUAD)
            for (int i = 0; i < MK_PIECES; i++) {
                struct mk_piece piece = mk_code_piece(bits, quad, i);
                words[piece.plane] |=
                    mk_move_bits(mk_load_u32(codes), piece.to, piece.width, piece.from);
            }
        for (int plane = 0; plane < bits; plane++) memcpy(lane + plane * stride, &words[plane], 4);
    }
}

MK_INLINE void pack_wide(const struct mk_packed *w, uint8_t *panel, int64_t row,
                         const uint8_t *codes, int64_t code_bytes, int64_t lane_bytes) {
    int64_t stride = w->plane_stride;
    /* that a row has per plane and K-block */
    int64_t lanes = code_bytes * 2 * MK_QUAD / lane_bytes;
    uint8_t *kblock = panel + row * lane_bytes;
    for (int64_t kblocks = w->kblocks; kblocks > 0;
         kblocks--, kblock += lanes * lane_bytes * MK_PANEL)
        for (int plane = 0; plane < 4; plane++)
            for (int64_t i = 0; i < lanes; i++, codes += lane_bytes)
                memcpy(kblock + plane * stride + i * lane_bytes * MK_PANEL, codes, lane_bytes);
}

static void pack_codes(const struct mk_packed *w, int64_t index, const uint8_t *codes) {
    uint8_t *panel = (uint8_t *)mk_kblock_codes(w, index / MK_PANEL, 0);
    int64_t row = index % MK_PANEL;
    uint8_t *lane = panel + row * MK_QUAD;
    switch (w->layout.values == MK_UNSIGNED || w->layout.table ? w->layout.bits : 0) {
    case 2: pack_narrow(w, lane, codes, 2); return;
    case 3: pack_narrow(w, lane, codes, 3); return;
    case 4: pack_narrow(w, lane, codes, 4); return;
    case 5: pack_narrow(w, lane, codes, 5); return;
    case 6: pack_narrow(w, lane, codes, 6); return;
    default: break;
    }
    switch (w->layout.values) {
    case MK_FLOAT32: pack_wide(w, panel, row, codes, 4, 4); break;
    case MK_BFLOAT16: pack_wide(w, panel, row, codes, 2, 4); break;
    case MK_FLOAT16: pack_wide(w, panel, row, codes, 2, 2); break;
    case MK_FLOAT8: pack_wide(w, panel, row, codes, 1, 2); break;
    default: pack_wide(w, panel, row, codes, 1, MK_QUAD);
    }
}

MK_INLINE void spread_sized(uint8_t *out, int64_t stride, const uint8_t *in, int64_t count,
                            int64_t bytes) {
    for (int64_t i = 0; i < count; i++) memcpy(out + i * stride, in + i * bytes, bytes);
}

static void spread(uint8_t *out, int64_t stride, const uint8_t *in, int64_t count, int64_t bytes) {
    if (bytes == 1) spread_sized(out, stride, in, count, 1);
    if (bytes == 2) spread_sized(out, stride, in, count, 2);
    if (bytes == 4) spread_sized(out, stride, in, count, 4);
}

static void pack_scales(const struct mk_packed *w, int64_t index, const struct mk_row *row) {
    const struct mk_layout *layout = &w->layout;
    uint8_t *panel = w->scales + index / MK_PANEL * w->panel_scale_bytes;
    int64_t lane = index % MK_PANEL;
    int64_t scale_bytes = mk_scale_bytes(layout->scaling);
    int64_t offset_bytes = mk_offset_bytes(layout);
    int64_t super_scales = mk_super_scale_count(layout->scaling);
    int64_t record = MK_PANEL * (scale_bytes + offset_bytes);
    int64_t groups = mk_ceil_div(w->kblocks * MK_KBLOCK, layout->group);
    int64_t run = super_scales ? MK_SUPERBLOCK / layout->group : groups;
    const uint16_t *halves = row->super_scales;
    for (int64_t first = 0; first < groups; first += run, halves += 2) {
        int64_t count = mk_min(run, groups - first);
        for (int64_t i = 0; i < super_scales; i++, panel += MK_PANEL * sizeof *halves)
            memcpy(panel + lane * 2, halves + i, 2);
        spread(panel + lane * scale_bytes, record, row->scales + first * scale_bytes, count,
               scale_bytes);
        spread(panel + MK_PANEL * scale_bytes + lane * offset_bytes, record,
               row->offsets + first * offset_bytes, count, offset_bytes);
        panel += count * record;
    }
}

/* Kernels would read FP8's NaN as 480. If a row has one, its first scale is set to all ones, which
 * is not finite in any scaling, so the row's output is not finite either. */
static void keep_fp8_nan(const struct mk_packed *w, const struct mk_row *row) {
    uint8_t largest = 0;
    for (int64_t i = 0, columns = w->columns; i < columns; i++) {
        uint8_t magnitude = row->codes[i] & 0x7F;
        largest = magnitude > largest ? magnitude : largest;
    }
    if (largest == 0x7F) memset(row->scales, 0xFF, mk_scale_bytes(w->layout.scaling));
}

void mk_pack_row(const struct mk_packed *packed, int64_t index, const struct mk_row *row,
                 uint8_t *spare) {
    const int32_t *order = packed->column_order;
    for (int64_t i = 0; order && i < packed->kblocks * MK_KBLOCK; i++)
        spare[i] = order[i] < 0 ? 0 : row->codes[order[i]];
    pack_codes(packed, index, order ? spare : row->codes);
    if (packed->layout.values == MK_FLOAT8) keep_fp8_nan(packed, row);
    if (packed->layout.scaling != MK_SCALE_NONE) pack_scales(packed, index, row);
}

void mk_unpack_int4_row(const struct mk_packed *packed, int64_t index, const struct mk_row *row) {
    int64_t lane = index % MK_PANEL;
    const uint8_t *scales = packed->scales + index / MK_PANEL * packed->panel_scale_bytes;
    for (int64_t kblock = 0; kblock < packed->kblocks; kblock++) {
        const uint8_t *codes = mk_kblock_codes(packed, index / MK_PANEL, kblock) + lane * MK_QUAD;
        for (int quad = 0; quad < MK_QUADS; quad++) {
            struct mk_piece piece = mk_code_piece(4, quad, 0);
            uint32_t word = mk_move_bits(mk_load_u32(codes + piece.plane * packed->plane_stride),
                                         piece.from, piece.width, piece.to);
            memcpy(row->codes + (kblock * MK_QUADS + quad) * MK_QUAD, &word, sizeof word);
        }
        struct mk_scale_place place = mk_group_place(&packed->layout, kblock);
        row->scales[kblock] = scales[place.scales + lane];
        row->offsets[kblock] = scales[place.offsets + lane];
        for (int64_t i = 0; i < 2; i++)
            row->super_scales[kblock * MK_KBLOCK / MK_SUPERBLOCK * 2 + i] =
                mk_load_u16(scales + place.super_scales + (i * MK_PANEL + lane) * 2);
    }
}

void mk_pack_indexed_row(const struct mk_packed *packed, int64_t index,
                         const struct mk_format *format, const uint8_t *blocks) {
    for (int64_t i = 0; i < packed->columns / MK_SUPERBLOCK; i++) {
        struct mk_indexed_block block;
        struct mk_index_place place = mk_index_place(packed, index / MK_PANEL, i);
        format->read_indices(blocks + i * format->block_bytes, &block);
        mk_pack_indexed_block(packed->codebook, &block, index % MK_PANEL, place.lines,
                              place.scales);
    }
}
