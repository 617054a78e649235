#include "format/split.h"

#include "format/format.h"
#include "format/zero_points.h"

struct mk_row mk_row_take(struct mk_arena *arena, const struct mk_layout *layout, int64_t columns) {
    int64_t padded = mk_round_up(columns, MK_SUPERBLOCK);
    int64_t groups = mk_ceil_div(padded, layout->group) + 1;
    struct mk_row row;
    row.codes = MK_TAKE(arena, uint8_t, padded * mk_code_bytes(layout));
    row.scales = MK_TAKE(arena, uint8_t, groups * mk_scale_bytes(layout->scaling));
    row.offsets = MK_TAKE(arena, uint8_t, groups * mk_offset_bytes(layout));
    row.super_scales = MK_TAKE(arena, uint16_t, padded / MK_SUPERBLOCK * 2);
    return row;
}

int64_t mk_stored_row(const moekit_matrix *matrix, int64_t row) {
    return mk_format(matrix->weights.format)->storage == MK_ROW_WORDS ? row / 8 : row;
}

/* An f16 is every super-block's d. An f32 would not fit there, so it goes into f32 group scales. */
static void apply_row_scale(const struct mk_format *format, const uint8_t *scale, int64_t columns,
                            const struct mk_row *out) {
    if (format->row_scale_bytes == 2) {
        for (int64_t i = 0; i < columns / MK_SUPERBLOCK; i++)
            out->super_scales[2 * i] = mk_load_u16(scale);
        return;
    }
    for (int64_t i = 0; i < columns / format->layout.group; i++) {
        float product = mk_load_f32(scale) * mk_load_f32(out->scales + 4 * i);
        memcpy(out->scales + 4 * i, &product, 4);
    }
}

static void split_blocks(const struct mk_format *format, const uint8_t *blocks, int64_t columns,
                         struct mk_row out) {
    const struct mk_layout *layout = &format->layout;
    int64_t groups = format->block_weights / layout->group;
    int64_t scale_bytes = groups * mk_scale_bytes(layout->scaling);
    int64_t offset_bytes = groups * mk_offset_bytes(layout);
    int64_t super_scales = format->block_weights == MK_SUPERBLOCK ? 2 : 0;
    for (int64_t done = 0; done < columns; done += format->block_weights) {
        format->split(blocks, &out);
        blocks += format->block_bytes;
        out = (struct mk_row){out.codes + format->block_weights, out.scales + scale_bytes,
                              out.offsets + offset_bytes, out.super_scales + super_scales};
    }
}

MK_INLINE void gather_sized(uint8_t *out, const uint8_t *in, int64_t stride, int64_t count,
                            int64_t bytes) {
    for (int64_t i = 0; i < count; i++) memcpy(out + i * bytes, in + i * stride, bytes);
}

static void gather(uint8_t *out, const uint8_t *in, int64_t stride, int64_t count, int64_t bytes) {
    if (stride == bytes) memcpy(out, in, count * bytes);
    else if (bytes == 4) gather_sized(out, in, stride, count, 4);
    else if (bytes == 2) gather_sized(out, in, stride, count, 2);
    else gather_sized(out, in, stride, count, 1);
}

/* `first` is the lowest bit of a byte's first code. */
MK_INLINE void split_nibbles(uint8_t *restrict codes, const uint8_t *restrict bytes, int64_t count,
                             int first) {
    for (int64_t i = 0; i < count / 2; i++) {
        codes[2 * i] = bytes[i] >> first & 15;
        codes[2 * i + 1] = bytes[i] >> (4 - first) & 15;
    }
    if (count % 2) codes[count - 1] = bytes[count / 2] >> first & 15;
}

static void split_bit_stream(uint8_t *restrict codes, const uint8_t *restrict bytes, int64_t count,
                             int bits) {
    if (bits == 4) {
        split_nibbles(codes, bytes, count, 0);
    } else if (bits == 8) {
        for (int64_t i = 0; i < count; i++) codes[i] = bytes[i] ^ 0x80;
    } else {
        uint32_t pending = 0;
        for (int64_t i = 0, held = 0; i < count; i++, held -= bits, pending >>= bits) {
            if (held < bits) {
                pending |= (uint32_t)*bytes++ << held;
                held += 8;
            }
            codes[i] = (uint8_t)(pending & ((1U << bits) - 1));
        }
    }
}

/* Brings a run of words together first. A multiple of three words holds whole codes of any width.
 */
static void split_column_words(uint8_t *codes, const uint8_t *words, int64_t stride, int64_t count,
                               int bits) {
    enum { RUN = 48 };
    uint8_t stream[RUN * 4] = {0};
    for (int64_t first = 0; first < count; first += RUN * 32 / bits) {
        int64_t length = mk_min(RUN * 32 / bits, count - first);
        gather(stream, words + first * bits / 32 * stride, stride, mk_ceil_div(length * bits, 32),
               4);
        split_bit_stream(codes + first, stream, length, bits);
    }
}

static void split_codes(const moekit_matrix *matrix, const struct mk_format *format, int64_t row,
                        const uint8_t *stored, uint8_t *codes) {
    int64_t stride = matrix->weights.column_stride;
    int64_t columns = matrix->columns;
    if (format->high_nibble_first) {
        split_nibbles(codes, stored, columns, 4);
    } else if (format->storage == MK_BIT_STREAM) {
        split_bit_stream(codes, stored, columns, format->layout.bits);
    } else if (format->storage == MK_COLUMN_WORDS) {
        split_column_words(codes, stored, stride, columns, format->layout.bits);
    } else if (format->storage == MK_ROW_WORDS) {
        int nibble = mk_awq_nibble(row);
        for (int64_t i = 0; i < columns; i++)
            codes[i] = (uint8_t)mk_field(stored + i * stride, nibble, 4);
    } else {
        gather(codes, stored, stride, columns, mk_code_bytes(&format->layout));
    }
}

static void split_scales(const moekit_matrix *matrix, const struct mk_layout *layout, int64_t row,
                         const struct mk_row *out) {
    int64_t groups = mk_ceil_div(matrix->columns, layout->group);
    int64_t bytes = mk_scale_bytes(layout->scaling);
    const moekit_strided_view *offsets = &matrix->offsets;
    row /= matrix->group_rows;
    gather(out->scales, mk_view_at(&matrix->scales, row, 0), matrix->scales.column_stride, groups,
           bytes);
    if (layout->offset == MK_OFFSET_MINIMUM)
        gather(out->offsets, mk_view_at(offsets, row, 0), offsets->column_stride, groups, bytes);
    if (layout->offset == MK_OFFSET_ZERO_POINT) mk_split_zero_points(matrix, row, out->offsets);
}

void mk_split_row(const moekit_matrix *matrix, const struct mk_layout *layout, int64_t row,
                  const uint8_t *stored, const struct mk_row *out) {
    const struct mk_format *format = mk_format(matrix->weights.format);
    if (format->storage == MK_BLOCKS)
        split_blocks(format, stored + format->row_scale_bytes, matrix->columns, *out);
    else split_codes(matrix, format, row, stored, out->codes);
    if (format->row_scale_bytes) apply_row_scale(format, stored, matrix->columns, out);
    if (format->needs_scales) split_scales(matrix, layout, row, out);
}
