#include "family/hf_layouts.h"

#include "base/numbers.h"
#include "family/families.h"

enum { MX_GROUP = 32, NVFP4_GROUP = 16, DEFAULT_FP8_BLOCK = 128, WORD_BITS = 32 };

#define E8M0_TYPES "F8_E8M0 or U8"
#define ANY_SCALE_TYPES "F32, F16, BF16, " E8M0_TYPES

static const struct mk_quantization *settings(const struct mk_reading *r) {
    return &r->scope->catalog->quantization;
}

static const struct mk_tensor *companion(const struct mk_reading *r, const char *suffix,
                                         bool required) {
    return (required ? mk_require : mk_take)(r->scope, r->stack->stem.text, suffix);
}

static void attach(const struct mk_reading *r, enum mk_part part, const struct mk_tensor *tensor,
                   moekit_format format, int64_t rows, int64_t columns) {
    (r->stack->transposed ? mk_attach_transposed : mk_attach)(r->scope, r->stack, part, tensor,
                                                              format, rows, columns);
}

/* Attaches weights whose rows are bit streams, stored in elements of `element_bits`. */
static void attach_codes(const struct mk_reading *r, moekit_format format, int64_t bits,
                         int64_t element_bits) {
    mk_attach(r->scope, r->stack, MK_WEIGHTS, r->weights, format, r->rows,
              mk_ceil_div(r->columns * bits, element_bits));
}

static void attach_scales(const struct mk_reading *r, int64_t group_rows, int64_t group_columns) {
    moekit_matrix *matrix = &r->stack->first.matrix;
    moekit_format format = (moekit_format)r->scales->format;
    if (mk_has_type(r->scales, E8M0_TYPES)) format = MOEKIT_E8M0;
    matrix->group_rows = mk_min(group_rows, r->rows);
    matrix->group_columns = mk_min(group_columns, r->columns);
    attach(r, MK_SCALES, r->scales, format, mk_ceil_div(r->rows, group_rows),
           mk_ceil_div(r->columns, group_columns));
}

/* Returns the group size that divides a row evenly among its scales. */
static int64_t even_group_size(const struct mk_reading *r) {
    int64_t groups = mk_per_row(r->stack, r->scales);
    if (r->columns % groups == 0) return r->columns / groups;
    mk_refuse(r->scope, MOEKIT_ERR_FORMAT,
              "the shape of tensor '%s' does not divide %" PRId64
              " inputs into equal groups, and the config states no group_size",
              r->scales->name, r->columns);
    return r->columns;
}

/* The shapes alone would not do, since a row's last group may be short. */
int64_t mk_group_size(const struct mk_reading *r) {
    const struct mk_quantization *stated = settings(r);
    int64_t found = 0;
    for (int i = 0; i < stated->group_size_count; i++) {
        int64_t size = stated->group_sizes[i];
        if (size == 0) continue;
        size = size < 0 ? r->columns : mk_min(size, r->columns);
        if (stated->group_size_count == 1) return size;
        if (mk_ceil_div(r->columns, size) != mk_per_row(r->stack, r->scales)) continue;
        if (found && found != size)
            mk_refuse(
                r->scope, MOEKIT_ERR_UNSUPPORTED,
                "the shape of tensor '%s' fits two of the config's values of group_size, %" PRId64
                " and %" PRId64,
                r->scales->name, found, size);
        found = size;
    }
    return found ? found : even_group_size(r);
}

void mk_attach_column_groups(const struct mk_reading *r, const char *suffix) {
    const struct mk_tensor *groups = companion(r, suffix, settings(r)->reordered);
    mk_check_type(r->scope, groups, "I32");
    mk_attach(r->scope, r->stack, MK_COLUMN_GROUPS, groups, MOEKIT_I32, 1, r->columns);
}

static void read_plain(const struct mk_reading *r) {
    attach(r, MK_WEIGHTS, r->weights, (moekit_format)r->weights->format, r->rows, r->columns);
}

static bool has_one_scale(const struct mk_reading *r) {
    return r->scales->elements == mk_max(r->stack->count, 1);
}

/* The shapes cannot tell the block size, since the last blocks may be partial. */
static void read_fp8_blocks(const struct mk_reading *r) {
    const struct mk_hf_family *family = &r->scope->catalog->family->hf;
    int64_t usual = family->fp8_block ? family->fp8_block : DEFAULT_FP8_BLOCK;
    read_plain(r);
    if (settings(r)->block_rows)
        attach_scales(r, settings(r)->block_rows, settings(r)->block_columns);
    else if (has_one_scale(r)) attach_scales(r, r->rows, r->columns);
    else attach_scales(r, usual, usual);
}

/* Reads 8-bit weights with scales per block, per matrix, per row or per group. */
static void read_scaled_bytes(const struct mk_reading *r) {
    const struct mk_quantization *stated = settings(r);
    attach_codes(r, mk_has_type(r->weights, "I8") ? MOEKIT_INT8 : MOEKIT_FP8_E4M3, 8, 8);
    bool by_row = mk_has_shape(r->scales, MK_AXES(r->stack->count, r->rows));
    if (has_one_scale(r)) attach_scales(r, r->rows, r->columns);
    else if (stated->block_rows && !by_row)
        attach_scales(r, stated->block_rows, stated->block_columns);
    else attach_scales(r, 1, mk_group_size(r));
}

static void read_mxfp8(const struct mk_reading *r) {
    attach_codes(r, MOEKIT_FP8_E4M3, 8, mk_has_type(r->weights, "U32") ? WORD_BITS : 8);
    attach_scales(r, 1, MX_GROUP);
}

static void read_mxfp4(const struct mk_reading *r) {
    attach_codes(r, MOEKIT_FP4_E2M1, 4, mk_has_type(r->weights, "U32") ? WORD_BITS : 8);
    attach_scales(r, 1, MX_GROUP);
}

static void read_mxfp4_blocks(const struct mk_reading *r) {
    struct mk_axes shape = {
        {r->stack->count, r->rows, mk_ceil_div(r->columns, MX_GROUP), MX_GROUP / 2}};
    if (mk_check_shape(r->scope, r->weights, shape))
        mk_set_part(r->stack, MK_WEIGHTS, r->weights, MOEKIT_FP4_E2M1, r->rows);
    attach_scales(r, 1, MX_GROUP);
}

static void read_nvfp4(const struct mk_reading *r, enum mk_part part, const char *suffix) {
    attach_codes(r, MOEKIT_FP4_E2M1, 4, 8);
    attach_scales(r, 1, NVFP4_GROUP);
    mk_attach_floats(r->scope, r->stack, part, companion(r, suffix, true), 1);
}

static void read_nvfp4_modelopt(const struct mk_reading *r) {
    read_nvfp4(r, MK_FACTOR, ".weight_scale_2");
}

static void read_nvfp4_compressed(const struct mk_reading *r) {
    read_nvfp4(r, MK_DIVISOR, ".weight_global_scale");
}

static void read_packed_integers(const struct mk_reading *r) {
    int64_t bits = settings(r)->bits;
    if (bits == 0) bits = mk_per_row(r->stack, r->weights) > mk_ceil_div(r->columns, 8) ? 8 : 4;
    int64_t group = mk_group_size(r);
    attach_codes(r, bits == 8 ? MOEKIT_UINT8 : MOEKIT_UINT4, bits, WORD_BITS);
    attach_scales(r, 1, group);
    const struct mk_tensor *zeros = companion(r, ".weight_zero_point", settings(r)->asymmetric);
    mk_check_type(r->scope, zeros, "I32");
    mk_attach(r->scope, r->stack, MK_OFFSETS, zeros, MOEKIT_I32,
              mk_ceil_div(r->rows * bits, WORD_BITS), mk_ceil_div(r->columns, group));
    mk_attach_column_groups(r, ".weight_g_idx");
}

/* Any module may override the config's bits and group size, so both come from the shapes. */
static void read_mlx(const struct mk_reading *r) {
    static const moekit_format formats[] = {
        [2] = MOEKIT_UINT2, [3] = MOEKIT_UINT3, [4] = MOEKIT_UINT4,
        [5] = MOEKIT_UINT5, [6] = MOEKIT_UINT6, [8] = MOEKIT_UINT8};
    int64_t row_bits = mk_per_row(r->stack, r->weights) * WORD_BITS;
    int64_t bits = row_bits / r->columns;
    if (row_bits % r->columns != 0 || bits >= MK_COUNT(formats) || !formats[bits]) {
        mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED,
                  "the shape of tensor '%s' fits no MLX matrix of %" PRId64 " x %" PRId64
                  " with 2, 3, 4, 5, 6 or 8 bits",
                  r->weights->name, r->rows, r->columns);
        return;
    }
    int64_t group = even_group_size(r);
    const struct mk_tensor *offsets = companion(r, ".biases", true);
    attach_codes(r, formats[bits], bits, WORD_BITS);
    attach_scales(r, 1, group);
    mk_check_type(r->scope, offsets, r->scales->type);
    mk_attach(r->scope, r->stack, MK_OFFSETS, offsets, (moekit_format)r->scales->format, r->rows,
              r->columns / group);
}

/* MLX's modes other than affine have the same names and dtypes, and any module may have its own. */
static void read_mlx_floats(const struct mk_reading *r) {
    if (mk_per_row(r->stack, r->weights) * WORD_BITS == r->columns * 8) {
        read_mxfp8(r);
    } else if (mk_per_row(r->stack, r->scales) * NVFP4_GROUP == r->columns) {
        attach_codes(r, MOEKIT_FP4_E2M1, 4, WORD_BITS);
        attach_scales(r, 1, NVFP4_GROUP);
        r->stack->first.matrix.scales.format = MOEKIT_FP8_E4M3;
    } else {
        read_mxfp4(r);
    }
}

/* A layout is recognised by the suffixes and dtypes of two tensors. The first row that matches
 * applies. */
static const struct layout {
    const char *weights, *weight_types;
    const char *scales, *scale_types;
    void (*read)(const struct mk_reading *reading);
} layouts[] = {
    /* For sharding, bitsandbytes can pass its bytes off as floats. */
    {".weight", "U8, " MK_FLOAT_TYPES, ".weight.quant_state.bitsandbytes__nf4", "U8",
     mk_read_bitsandbytes},
    {".weight", MK_FLOAT_TYPES, NULL, NULL, read_plain},
    {"", MK_FLOAT_TYPES, NULL, NULL, read_plain},
    {".weight", "F8_E4M3", ".weight_scale_inv", ANY_SCALE_TYPES, read_fp8_blocks},
    {"", "F8_E4M3", "_scale_inv", ANY_SCALE_TYPES, read_fp8_blocks},
    {".weight", "F8_E4M3", ".weight_scale", MK_FLOAT_TYPES, read_scaled_bytes},
    {".weight", "F8_E4M3", ".weight_scale", E8M0_TYPES, read_mxfp8},
    {"", "F8_E4M3", "_scale", E8M0_TYPES, read_mxfp8},
    {".weight", "F8_E4M3", ".scale", ANY_SCALE_TYPES, read_fp8_blocks},
    {".weight", "I8", ".scale", E8M0_TYPES, read_mxfp4},
    {".weight", "I8", ".weight_scale", MK_FLOAT_TYPES, read_scaled_bytes},
    {".weight", "U8", ".weight_scale", "F8_E4M3", read_nvfp4_modelopt},
    {".weight", "U8", ".weight.qs", "F32", mk_read_colibri},
    {".weight", "U8", ".scale", E8M0_TYPES, read_mxfp4},
    {".weight", "U32", ".scales", MK_FLOAT_TYPES, read_mlx},
    {".weight", "U32", ".scales", "U8", read_mlx_floats},
    {".weight_packed", "I32", ".weight_scale", MK_FLOAT_TYPES, read_packed_integers},
    {".weight_packed", "U8", ".weight_scale", "F8_E4M3", read_nvfp4_compressed},
    {".weight_packed", "U8", ".weight_scale", E8M0_TYPES, read_mxfp4},
    {".qweight", "I32", ".scales", MK_FLOAT_TYPES, mk_read_gptq_or_awq},
    {"_blocks", "U8", "_scales", E8M0_TYPES, read_mxfp4_blocks},
};

/* These tensors are ignored. They describe how a GPU engine quantises activations, or repeat the
 * shape. */
static const char *const idle_companions[] = {".input_scale", ".input_global_scale",
                                              ".input_zero_point", ".weight_shape",
                                              "_activation_scale"};

static const struct mk_tensor *any_weights(const struct mk_scope *scope, const char *stem) {
    const struct mk_tensor *weights = NULL;
    for (int64_t i = 0; i < MK_COUNT(layouts) && !weights; i++)
        weights = mk_peek(scope, stem, layouts[i].weights);
    return weights;
}

bool mk_hf_has_matrix(const struct mk_scope *scope, const char *stem) {
    return any_weights(scope, stem) != NULL;
}

enum fit { FITS_NOT, FITS_WEIGHTS, FITS_NAMES, FITS_ALL };

static enum fit fit_of(const struct mk_scope *scope, const char *stem,
                       const struct layout *layout) {
    const struct mk_tensor *weights = mk_peek(scope, stem, layout->weights);
    if (!weights || !mk_has_type(weights, layout->weight_types)) return FITS_NOT;
    if (!layout->scales) return FITS_ALL;
    const struct mk_tensor *scales = mk_peek(scope, stem, layout->scales);
    if (!scales) return FITS_WEIGHTS;
    return mk_has_type(scales, layout->scale_types) ? FITS_ALL : FITS_NAMES;
}

/* Returns NULL after a refusal, whose message says what the closest layout lacks. */
static const struct layout *recognize(struct mk_scope *scope, const char *stem) {
    const struct layout *nearest = NULL;
    enum fit best = FITS_NOT;
    for (const struct layout *layout = layouts; layout < layouts + MK_COUNT(layouts); layout++) {
        enum fit fit = fit_of(scope, stem, layout);
        if (fit == FITS_ALL) return layout;
        /* Bytes alone are no sign of bitsandbytes, so a refusal does not suggest it. */
        if (fit <= best || (fit == FITS_WEIGHTS && layout->read == mk_read_bitsandbytes)) continue;
        best = fit;
        nearest = layout;
    }
    const struct mk_tensor *weights = any_weights(scope, stem);
    if (!weights) {
        mk_require(scope, stem, ".weight");
    } else if (!nearest) {
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' has dtype %s, which no supported layout stores under that name",
                  weights->name, weights->type);
    } else if (best == FITS_NAMES) {
        mk_check_type(scope, mk_peek(scope, stem, nearest->scales), nearest->scale_types);
    } else {
        mk_refuse(scope, MOEKIT_ERR_FORMAT,
                  "tensor '%s' has dtype %s, but its scales (such as '%s%s') are missing",
                  weights->name, weights->type, stem, nearest->scales);
    }
    return NULL;
}

void mk_hf_read_matrix(struct mk_scope *scope, struct mk_stack *stack) {
    const char *stem = stack->stem.text;
    const struct layout *layout = recognize(scope, stem);
    if (!layout) return;
    struct mk_reading reading = {
        scope, stack, stack->first.matrix.rows, stack->first.matrix.columns, NULL, NULL};
    reading.weights = mk_require(scope, stem, layout->weights);
    if (layout->scales) reading.scales = mk_require(scope, stem, layout->scales);
    if (!mk_scope_ok(scope)) return;
    layout->read(&reading);
    const char *bias = layout->weights[0] == '.' ? ".bias" : "_bias";
    mk_attach_floats(scope, stack, MK_BIAS, mk_take(scope, stem, bias), reading.rows);
    for (int64_t i = 0; i < MK_COUNT(idle_companions) && layout->scales; i++)
        mk_take(scope, stem, idle_companions[i]);
}
