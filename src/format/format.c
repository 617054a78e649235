#include "format/format.h"

#include "format/gguf/blocks.h"

const int8_t mk_fp4_table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* NF4's values (Dettmers et al., QLoRA), in the unit that rounds them best to bytes. */
enum { NF4_STEPS = 124 };
/* clang-format off */
#define NF4_VALUES(X) \
    X(-1.0F) X(-0.696192801F) X(-0.525073051F) X(-0.394917488F) X(-0.284441382F) X(-0.184773430F) \
    X(-0.091050036F) X(0.0F) X(0.079580300F) X(0.160930201F) X(0.246112302F) X(0.337915242F) \
    X(0.440709829F) X(0.562617004F) X(0.722956836F) X(1.0F)
/* clang-format on */
#define EXACT(value) (value) * NF4_STEPS,
#define ROUNDED(value) (int8_t)((int)((value)*NF4_STEPS + NF4_STEPS + 0.5F) - NF4_STEPS),
static const float nf4_exact[16] = {NF4_VALUES(EXACT)};
static const int8_t nf4_table[16] = {NF4_VALUES(ROUNDED)};

#define FORMAT(...) (&(const struct mk_format){__VA_ARGS__})
#define FLOATS(text, kind, n)                                                                      \
    .name = (text), .storage = MK_NUMBERS, .layout = {.values = (kind), .bits = (n), .unit = 1}
#define CODES(text, how, ...)                                                                      \
    FORMAT(.name = (text), .storage = (how), .needs_scales = true, .layout = {__VA_ARGS__})
#define UNSIGNED(n) CODES("UINT" #n, MK_BIT_STREAM, MK_PLAIN_CODES(n), .unit = 1)
#define GPTQ(text, less_one, ...)                                                                  \
    FORMAT(.name = (text), .storage = MK_COLUMN_WORDS, .needs_scales = true,                       \
           .zero_points_less_one = (less_one), .layout = {__VA_ARGS__, .unit = 1})
/* Kernels take bytes as signed, so the top bit is flipped as a row is split. */
#define UNSIGNED_BYTES .values = MK_SIGNED, .bits = 8, .zero = -128
#define NO_WEIGHTS(text, n) FORMAT(.name = (text), .storage = MK_NO_WEIGHTS, .layout.bits = (n))
#define BLOCKS(id, definition, gguf_type) [id] = &(definition),

static const struct mk_format *const formats[] = {
    [MOEKIT_F32] = FORMAT(FLOATS("F32", MK_FLOAT32, 32)),
    [MOEKIT_F16] = FORMAT(FLOATS("F16", MK_FLOAT16, 16)),
    [MOEKIT_BF16] = FORMAT(FLOATS("BF16", MK_BFLOAT16, 16)),
    [MOEKIT_E8M0] = NO_WEIGHTS("E8M0", 8),
    [MOEKIT_I32] = NO_WEIGHTS("I32", 32),
    [MOEKIT_I64] = NO_WEIGHTS("I64", 64),
    [MOEKIT_FP8_E4M3] = FORMAT(FLOATS("FP8_E4M3", MK_FLOAT8, 8), .needs_scales = true),
    [MOEKIT_FP4_E2M1] = CODES("FP4_E2M1", MK_BIT_STREAM, MK_FP4_VALUES),
    [MOEKIT_INT8] = CODES("INT8", MK_NUMBERS, .values = MK_SIGNED, .bits = 8, .unit = 1),
    [MOEKIT_UINT2] = UNSIGNED(2),
    [MOEKIT_UINT3] = UNSIGNED(3),
    [MOEKIT_UINT4] = UNSIGNED(4),
    [MOEKIT_UINT5] = UNSIGNED(5),
    [MOEKIT_UINT6] = UNSIGNED(6),
    [MOEKIT_UINT8] = CODES("UINT8", MK_BIT_STREAM, UNSIGNED_BYTES, .unit = 1),
    [MOEKIT_GPTQ2] = GPTQ("GPTQ2", true, MK_PLAIN_CODES(2)),
    [MOEKIT_GPTQ2_V2] = GPTQ("GPTQ2_V2", false, MK_PLAIN_CODES(2)),
    [MOEKIT_GPTQ3] = GPTQ("GPTQ3", true, MK_PLAIN_CODES(3)),
    [MOEKIT_GPTQ3_V2] = GPTQ("GPTQ3_V2", false, MK_PLAIN_CODES(3)),
    [MOEKIT_GPTQ4] = GPTQ("GPTQ4", true, MK_PLAIN_CODES(4)),
    [MOEKIT_GPTQ4_V2] = GPTQ("GPTQ4_V2", false, MK_PLAIN_CODES(4)),
    [MOEKIT_GPTQ8] = GPTQ("GPTQ8", true, UNSIGNED_BYTES),
    [MOEKIT_GPTQ8_V2] = GPTQ("GPTQ8_V2", false, UNSIGNED_BYTES),
    [MOEKIT_AWQ4] = CODES("AWQ4", MK_ROW_WORDS, MK_PLAIN_CODES(4), .unit = 1),
    [MOEKIT_NF4] = FORMAT(.name = "NF4", .storage = MK_BIT_STREAM, .needs_scales = true,
                          .high_nibble_first = true,
                          .layout = {.values = MK_SIGNED,
                                     .bits = 4,
                                     .table = nf4_table,
                                     .exact_table = nf4_exact,
                                     .unit = 1.0F / NF4_STEPS}),
    MK_GGUF_BLOCKS(BLOCKS) /* each row ends in a comma */
};

const struct mk_format *mk_format(moekit_format format) {
    return (uint32_t)format < MK_COUNT(formats) ? formats[format] : NULL;
}

enum mk_scaling mk_scaling_of(moekit_format format) {
    switch (format) {
    case MOEKIT_F32: return MK_SCALE_F32;
    case MOEKIT_F16: return MK_SCALE_F16;
    case MOEKIT_BF16: return MK_SCALE_BF16;
    case MOEKIT_E8M0: return MK_SCALE_E8M0;
    case MOEKIT_FP8_E4M3: return MK_SCALE_E4M3;
    default: return MK_SCALE_NONE;
    }
}

const char *moekit_format_name(moekit_format format) {
    const struct mk_format *found = mk_format(format);
    return found ? found->name : NULL;
}

int64_t moekit_row_bytes(moekit_format format, int64_t columns) {
    const struct mk_format *found = mk_format(format);
    if (!found || columns < 0 || columns > INT64_MAX / 128) return -1;
    switch (found->storage) {
    case MK_BLOCKS:
        if (columns % found->block_weights) return -1;
        return found->row_scale_bytes + columns / found->block_weights * found->block_bytes;
    case MK_COLUMN_WORDS: return mk_ceil_div(columns * found->layout.bits, 32) * 4;
    case MK_ROW_WORDS: return -1;
    default: return mk_ceil_div(columns * found->layout.bits, 8);
    }
}
