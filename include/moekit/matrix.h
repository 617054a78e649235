/* Weight matrices as checkpoints store them. A matrix is [rows, columns] = [outputs, inputs]. */
#ifndef MOEKIT_MATRIX_H
#define MOEKIT_MATRIX_H

#include <moekit/base.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum moekit_format {
    /* Plain numbers, little-endian. */
    MOEKIT_F32 = 0,
    MOEKIT_F16 = 1,
    MOEKIT_BF16 = 2,
    MOEKIT_E8M0 = 3, /* scales only */
    MOEKIT_I32 = 4,  /* indices and zero points only */
    MOEKIT_I64 = 5,  /* indices only */

    /* GGUF blocks, which hold their own scales. A row is a whole number of blocks. */
    MOEKIT_Q4_0 = 6,
    MOEKIT_Q4_1 = 7,
    MOEKIT_Q5_0 = 8,
    MOEKIT_Q5_1 = 9,
    MOEKIT_Q8_0 = 10,
    MOEKIT_Q2_K = 11,
    MOEKIT_Q3_K = 12,
    MOEKIT_Q4_K = 13,
    MOEKIT_Q5_K = 14,
    MOEKIT_Q6_K = 15,
    MOEKIT_IQ4_NL = 16,
    MOEKIT_IQ4_XS = 17,
    MOEKIT_MXFP4 = 18,
    MOEKIT_NVFP4 = 19,
    MOEKIT_IQ1_S = 20,
    MOEKIT_IQ1_M = 21,
    MOEKIT_IQ2_XXS = 22,
    MOEKIT_IQ2_XS = 23,
    MOEKIT_IQ2_S = 24,
    MOEKIT_IQ3_XXS = 25,
    MOEKIT_IQ3_S = 26,

    /* Codes that need the matrix's `scales`. A row is a bit stream, lowest bits first, that starts
     * on a byte. Without `offsets`, an n-bit unsigned code stands for code - 2^(n-1). */
    MOEKIT_FP8_E4M3 = 27, /* also a format of scales */
    MOEKIT_FP4_E2M1 = 28,
    MOEKIT_INT8 = 29, /* signed */
    MOEKIT_UINT2 = 30,
    MOEKIT_UINT3 = 31,
    MOEKIT_UINT4 = 32,
    MOEKIT_UINT5 = 33,
    MOEKIT_UINT6 = 34,
    MOEKIT_UINT8 = 35,

    /* Codes in 32-bit words, with `scales` and zero points. The view's elements are words. */
    /* A word holds 8 columns of a row. Zero points are stored minus one, which is subtracted
     * from their whole word: a zero point of 0 borrows from the next. */
    MOEKIT_GPTQ4 = 36,
    MOEKIT_GPTQ4_V2 = 37, /* the same, with zero points stored as they are */
    /* A word holds 8 rows of a column, in the order 0 2 4 6 1 3 5 7. So do the zero points'
     * words. */
    MOEKIT_AWQ4 = 38,
    /* GPTQ's other widths. A row's words are one bit stream, so 3-bit codes and zero points cross
     * from word to word. A 3-bit zero point of 0 is stored as 7, and borrows nothing. */
    MOEKIT_GPTQ2 = 39,
    MOEKIT_GPTQ2_V2 = 40,
    MOEKIT_GPTQ3 = 41,
    MOEKIT_GPTQ3_V2 = 42,
    MOEKIT_GPTQ8 = 43,
    MOEKIT_GPTQ8_V2 = 44,

    /* More GGUF blocks. */
    MOEKIT_TQ1_0 = 45,
    MOEKIT_TQ2_0 = 46,
    MOEKIT_Q1_0 = 47,
    MOEKIT_Q2_0 = 48,

    /* The GGUF blocks of ik_llama.cpp. A KS or KSS row starts with a scale. */
    MOEKIT_Q6_0 = 49,
    MOEKIT_IQ2_K = 50,
    MOEKIT_IQ3_K = 51,
    MOEKIT_IQ4_K = 52,
    MOEKIT_IQ5_K = 53,
    MOEKIT_IQ6_K = 54,
    MOEKIT_IQ2_KS = 55,
    MOEKIT_IQ3_KS = 56,
    MOEKIT_IQ4_KS = 57,
    MOEKIT_IQ4_KSS = 58,
    MOEKIT_IQ5_KS = 59,

    /* bitsandbytes' 16 values from -1 to 1, with `scales`. A byte's high nibble comes first. */
    MOEKIT_NF4 = 60,
} moekit_format;

/* A two-dimensional array of any alignment, which is absent if `data` is NULL. Element (i, j) lies
 * at data + i * row_stride + j * column_stride, in bytes. A stride of 0 means contiguous, row after
 * row. GGUF blocks and bit streams take no column stride. */
typedef struct moekit_grid {
    const void *data;
    moekit_format format;
    int64_t row_stride, column_stride;
} moekit_strided_view;

typedef moekit_strided_view moekit_grid; /* its earlier name */

typedef struct moekit_matrix {
    size_t size;
    int64_t rows, columns;
    moekit_strided_view weights;

    /* One scale (F32, F16, BF16, E8M0 or FP8_E4M3) for each group of group_rows x group_columns
     * weights. The last groups may be short. A `group_rows` of 0 means 1, and a `group_columns` of
     * 0 means all columns. */
    moekit_strided_view scales;
    int64_t group_rows, group_columns;

    /* Unsigned codes may have one of two kinds of offset:
     * - Floats with the format and shape of `scales`: weight = code * scale + offset.
     * - Zero points as I32: weight = (code - zero point) * scale. A zero point has as many bits as
     *   a code, and those of neighbouring rows share a word. */
    moekit_strided_view offsets;

    /* I32 [1, columns]: each column's group, for groups that are not runs of neighbouring columns
     * (GPTQ's g_idx). No group may have more than group_columns columns. */
    moekit_strided_view column_groups;

    moekit_strided_view factor;  /* one float that multiplies every weight */
    moekit_strided_view divisor; /* one float that divides every weight */
    moekit_strided_view bias;    /* floats [1, rows], added to the matmul's result */
} moekit_matrix;

static inline moekit_matrix moekit_default_matrix(void) { MOEKIT_RETURN_DEFAULTS(moekit_matrix); }

/* A densely stored matrix of plain numbers or GGUF blocks. */
static inline moekit_matrix moekit_dense_matrix(moekit_format format, int64_t rows, int64_t columns,
                                                const void *data) {
    moekit_matrix matrix = moekit_default_matrix();
    matrix.rows = rows;
    matrix.columns = columns;
    matrix.weights.data = data;
    matrix.weights.format = format;
    return matrix;
}

/* Returns a name such as "Q4_K", or NULL for a value that is not a format. */
MOEKIT_API const char *moekit_format_name(moekit_format format);

/* Returns the bytes of a contiguous row without separate scales, or -1 if the format cannot hold a
 * row of that length. */
MOEKIT_API int64_t moekit_row_bytes(moekit_format format, int64_t columns);

#ifdef __cplusplus
}
#endif
#endif
