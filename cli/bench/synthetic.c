#include "bench/synthetic.h"

#include "format/format.h"
#include "format/split.h"
#include <stdlib.h>
#include <strings.h>

static const struct recipe scaled_recipes[] = {
    {"fp8-block", MOEKIT_FP8_E4M3, MOEKIT_F32, 128, 128, .offsets = NO_OFFSETS},
    {"fp8-channel", MOEKIT_FP8_E4M3, MOEKIT_F32, 1, 0, .offsets = NO_OFFSETS},
    {"fp4-e8m0", MOEKIT_FP4_E2M1, MOEKIT_E8M0, 1, 32, .offsets = NO_OFFSETS},
    {"fp4-e4m3", MOEKIT_FP4_E2M1, MOEKIT_FP8_E4M3, 1, 16, .offsets = NO_OFFSETS},
    {"int4-g32", MOEKIT_UINT4, MOEKIT_BF16, 1, 32, .offsets = NO_OFFSETS},
    {"int4-g64", MOEKIT_UINT4, MOEKIT_F32, 1, 64, .offsets = NO_OFFSETS},
    {"int4-row", MOEKIT_UINT4, MOEKIT_F32, 1, 0, .offsets = NO_OFFSETS},
    {"int4-zero-point", MOEKIT_UINT4, MOEKIT_BF16, 1, 32, .offsets = ZERO_POINTS},
    {"int8-row", MOEKIT_INT8, MOEKIT_F32, 1, 0, .offsets = NO_OFFSETS},
    {"gptq", MOEKIT_GPTQ4, MOEKIT_F16, 1, 128, .offsets = ZERO_POINTS},
    {"gptq-act-order", MOEKIT_GPTQ4, MOEKIT_F16, 1, 128, ZERO_POINTS, .scattered = true},
    {"awq", MOEKIT_AWQ4, MOEKIT_F16, 1, 128, .offsets = ZERO_POINTS},
    {"nf4", MOEKIT_NF4, MOEKIT_F32, 1, 64, .offsets = NO_OFFSETS},
    {"mlx-4bit", MOEKIT_UINT4, MOEKIT_BF16, 1, 64, .offsets = MINIMUMS},
    {"mlx-8bit", MOEKIT_UINT8, MOEKIT_BF16, 1, 64, .offsets = MINIMUMS},
};

bool recipe_at(int index, struct recipe *recipe) {
    for (moekit_format id = 0; mk_format(id); id++) {
        const struct mk_format *format = mk_format(id);
        if (format->needs_scales || format->storage == MK_NO_WEIGHTS || index-- > 0) continue;
        *recipe = (struct recipe){.name = format->name, .weights = id};
        return true;
    }
    if (index < MK_COUNT(scaled_recipes)) *recipe = scaled_recipes[index];
    return index < MK_COUNT(scaled_recipes);
}

moekit_status find_recipe(const char *name, struct recipe *recipe, moekit_error *error) {
    size_t length = strcspn(name, "+");
    for (int i = 0; recipe_at(i, recipe); i++) {
        if (strncasecmp(name, recipe->name, length) != 0 || recipe->name[length]) continue;
        if (!name[length]) return MOEKIT_OK;
        recipe->name = name;
        recipe->down = name + length + 1;
        if (!strchr(recipe->down, '+')) return MOEKIT_OK;
    }
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "unknown format '%s'", name);
}

void fill_random(uint64_t *state, float deviation, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = mk_random_bits(state);
        int sum = 0;
        for (int shift = 0; shift < 64; shift += 16) sum += (int16_t)(bits >> shift);
        values[i] = (float)sum * (deviation / 37837); /* the deviation of that sum */
    }
}

static void fill_bytes(uint64_t *state, uint8_t *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i += 8) {
        uint64_t bits = mk_random_bits(state);
        memcpy(bytes + i, &bits, mk_min(8, count - i));
    }
}

/* Rounds as is easiest: any nearby number will do. */
static void store_number(moekit_format format, float value, uint8_t *out) {
    uint32_t sign = value < 0;
    uint32_t bits = mk_to_bits(value);
    if (format == MOEKIT_BF16) bits = mk_to_bf16(value);
    if (format == MOEKIT_F16) bits = mk_to_f16_upward(fabsf(value)) | sign << 15;
    if (format == MOEKIT_FP8_E4M3) bits = mk_to_f16_upward(fabsf(value) / 256) >> 7 | sign << 7;
    if (format == MOEKIT_E8M0) bits >>= 23;
    memcpy(out, &bits, moekit_row_bytes(format, 1));
}

static void fill_numbers(moekit_format format, uint64_t *state, float deviation, uint8_t *bytes,
                         int64_t count) {
    int64_t size = moekit_row_bytes(format, 1);
    for (int64_t i = 0; i < count; i++) {
        float value = 0;
        fill_random(state, deviation, &value, 1);
        store_number(format, value, bytes + i * size);
    }
}

static bool is_plausible(const float *weights, int count, float deviation, float most_bias) {
    float sum = 0;
    float squares = 0;
    for (int i = 0; i < count; i++) {
        sum += weights[i];
        squares += weights[i] * weights[i];
    }
    float found = sqrtf(squares / (float)count);
    return found > 0.6F * deviation && found < 1.4F * deviation &&
           fabsf(sum) < most_bias * found * (float)count;
}

/* Draws random blocks and keeps those that decode to plausible weights, so that this needs to know
 * nothing of a format's fields. The matrix is filled from that pool. */
static void fill_blocks(const struct mk_format *format, uint64_t *state, float deviation,
                        uint8_t *bytes, int64_t count) {
    enum { POOL = 64 };
    uint8_t pool[POOL][2 * MK_SUPERBLOCK];
    uint8_t parts[3][MK_SUPERBLOCK];
    uint16_t super_scales[2];
    struct mk_row row = {parts[0], parts[1], parts[2], super_scales};
    float weights[MK_SUPERBLOCK];
    /* Random codes that stand for -1, 0, 1 and 2 are hardly ever centred on zero. */
    float most_bias = format->layout.bits == 2 && !mk_is_two_level(&format->layout) ? 0.5F : 0.25F;
    for (int64_t kept = 0; kept < mk_min(POOL, count);) {
        fill_bytes(state, pool[kept], format->block_bytes);
        format->split(pool[kept], &row);
        mk_decode_row(&format->layout, &row, NULL, format->block_weights, weights);
        kept += is_plausible(weights, format->block_weights, deviation, most_bias);
    }
    for (int64_t i = 0; i < count; i++)
        memcpy(bytes + i * format->block_bytes,
               pool[i < POOL ? (uint64_t)i : mk_random_bits(state) % POOL], format->block_bytes);
}

/* Any blocks will do for a row that has a scale of its own, which is fitted to the first. */
static void fill_scaled_rows(const moekit_matrix *matrix, uint64_t *state, float deviation) {
    const struct mk_format *format = mk_format(matrix->weights.format);
    moekit_format scale = format->row_scale_bytes == 2 ? MOEKIT_F16 : MOEKIT_F32;
    moekit_matrix one_block = moekit_dense_matrix(matrix->weights.format, 1, MK_SUPERBLOCK, NULL);
    uint8_t parts[3][MK_SUPERBLOCK];
    uint16_t super_scales[2];
    struct mk_row split = {parts[0], parts[1], parts[2], super_scales};
    float weights[MK_SUPERBLOCK];
    for (int64_t row = 0; row < matrix->rows; row++) {
        uint8_t *bytes = (uint8_t *)mk_view_at(&matrix->weights, row, 0);
        fill_bytes(state, bytes, matrix->weights.row_stride);
        store_number(scale, 1, bytes);
        mk_split_row(&one_block, &format->layout, 0, bytes, &split);
        mk_decode_row(&format->layout, &split, NULL, MK_SUPERBLOCK, weights);
        float squares = 1;
        for (int i = 0; i < MK_SUPERBLOCK; i++) squares += weights[i] * weights[i];
        store_number(scale, deviation / sqrtf(squares / MK_SUPERBLOCK), bytes);
    }
}

static void fill_scales(const moekit_matrix *matrix, const struct recipe *recipe, float deviation,
                        uint64_t *state) {
    const struct mk_layout *layout = &mk_format(recipe->weights)->layout;
    float middle = (float)(1 << (layout->bits - 1));
    float code_deviation = layout->table || !mk_is_integer(layout) ? 3 : middle * 0.6F;
    if (layout->exact_table) code_deviation = 0.5F;
    int64_t size = moekit_row_bytes(recipe->scales, 1);
    uint8_t *offsets = (uint8_t *)matrix->offsets.data;
    for (int64_t at = 0; at < mk_part_bytes(matrix, MK_SCALES); at += size) {
        float scale =
            deviation / code_deviation * (0.7F + (float)(mk_random_bits(state) % 600) / 1000);
        store_number(recipe->scales, scale, (uint8_t *)matrix->scales.data + at);
        if (recipe->offsets == MINIMUMS)
            store_number(recipe->scales, -scale * middle, offsets + at);
    }
    if (recipe->offsets == ZERO_POINTS)
        fill_bytes(state, offsets, mk_part_bytes(matrix, MK_OFFSETS));
    int32_t *groups = (int32_t *)matrix->column_groups.data;
    for (int64_t i = 0; groups && i < matrix->columns; i++) {
        int64_t other = (int64_t)(mk_random_bits(state) % (i + 1));
        groups[i] = groups[other];
        groups[other] = (int32_t)(i / matrix->group_columns);
    }
}

moekit_status random_matrix(const struct recipe *recipe, int64_t rows, int64_t columns,
                            uint64_t *state, moekit_matrix *matrix, moekit_error *error) {
    const struct mk_format *format = mk_format(recipe->weights);
    *matrix = moekit_dense_matrix(recipe->weights, rows, columns, NULL);
    matrix->group_rows = recipe->group_rows;
    matrix->group_columns = recipe->group_columns;
    matrix->scales.format = recipe->scales;
    matrix->offsets.format = recipe->offsets == ZERO_POINTS ? MOEKIT_I32 : recipe->scales;
    matrix->column_groups.format = MOEKIT_I32;
    mk_parts parts = 1U << MK_WEIGHTS | (unsigned)format->needs_scales << MK_SCALES |
                     (unsigned)(recipe->offsets != NO_OFFSETS) << MK_OFFSETS |
                     (unsigned)recipe->scattered << MK_COLUMN_GROUPS;
    MK_TRY(mk_matrix_complete(matrix, parts, false, error));
    for (int part = 0; part < MK_PART_COUNT; part++) {
        if (!mk_has_part(parts, part)) continue;
        moekit_strided_view *view = mk_matrix_part(matrix, part);
        view->data = calloc(1, mk_part_bytes(matrix, part));
        if (!view->data) return mk_fail_memory(error, "random weights");
    }

    uint8_t *bytes = (uint8_t *)matrix->weights.data;
    float deviation = 1 / sqrtf((float)columns);
    if (format->row_scale_bytes) fill_scaled_rows(matrix, state, deviation);
    else if (format->storage == MK_BLOCKS)
        fill_blocks(format, state, deviation, bytes, rows * columns / format->block_weights);
    else if (mk_is_integer(&format->layout))
        fill_bytes(state, bytes, mk_part_bytes(matrix, MK_WEIGHTS));
    else
        fill_numbers(recipe->weights, state, format->needs_scales ? 3 : deviation, bytes,
                     rows * columns);
    if (format->needs_scales) fill_scales(matrix, recipe, deviation, state);
    return MOEKIT_OK;
}

void free_random_matrix(moekit_matrix *matrix) {
    for (int part = 0; part < MK_PART_COUNT; part++)
        free((void *)mk_matrix_part(matrix, part)->data);
    *matrix = (moekit_matrix){0};
}
