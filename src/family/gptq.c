/* GPTQ and AWQ, which AutoRound writes too. They have the same tensor names, and store every tensor
 * with the inputs as its first axis. */
#include "base/numbers.h"
#include "family/hf_layouts.h"

static const struct width {
    int64_t bits;
    moekit_format less_one, exact; /* by how zero points are stored */
} widths[] = {{4, MOEKIT_GPTQ4, MOEKIT_GPTQ4_V2},
              {8, MOEKIT_GPTQ8, MOEKIT_GPTQ8_V2},
              {3, MOEKIT_GPTQ3, MOEKIT_GPTQ3_V2},
              {2, MOEKIT_GPTQ2, MOEKIT_GPTQ2_V2}};

static int64_t words(int64_t codes, int64_t bits) { return mk_ceil_div(codes * bits, 32); }

/* Modules may override the config's bits, so the shape decides. If no width fits it, the one that
 * is returned makes the check of the shape fail. */
static const struct width *find_width(const struct mk_reading *r, int64_t stated_bits) {
    const struct width *stated = widths;
    const struct width *fitting = NULL;
    for (const struct width *width = widths; width < widths + MK_COUNT(widths); width++) {
        bool fits = mk_per_row(r->stack, r->weights) == words(r->columns, width->bits);
        if (width->bits == stated_bits) stated = width;
        if (fits && (!fitting || width->bits == stated_bits)) fitting = width;
    }
    if (fitting && stated_bits && fitting != stated)
        mk_refuse(r->scope, MOEKIT_ERR_FORMAT,
                  "key 'bits' is %" PRId64 ", but tensor '%s' has the shape of %" PRId64 " bits",
                  stated_bits, r->weights->name, fitting->bits);
    return fitting ? fitting : stated;
}

/* Returns the bits of a code. */
static int64_t attach_gptq_codes(const struct mk_reading *r, const struct mk_quantization *stated) {
    const struct width *width = find_width(r, stated->bits);
    /* GPTQModel has subtracted 4 from these zero points where other writers subtract 1. */
    if (width->bits == 3 && stated->method == MK_METHOD_GPTQ && !stated->exact_zero_points &&
        stated->symmetry != MK_ALL_SYMMETRIC)
        mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' has 3 bits and key 'sym' is false: writers disagree on such zero "
                  "points unless 'checkpoint_format' is gptq_v2",
                  r->weights->name);
    mk_attach_transposed(r->scope, r->stack, MK_WEIGHTS, r->weights,
                         stated->exact_zero_points ? width->exact : width->less_one, r->rows,
                         words(r->columns, width->bits));
    r->stack->first.symmetry = stated->symmetry;
    mk_attach_column_groups(r, ".g_idx");
    return width->bits;
}

void mk_read_gptq_or_awq(const struct mk_reading *r) {
    const struct mk_quantization *stated = &r->scope->catalog->quantization;
    int64_t bits = 4;
    if (stated->method == MK_METHOD_AWQ)
        mk_attach_transposed(r->scope, r->stack, MK_WEIGHTS, r->weights, MOEKIT_AWQ4,
                             words(r->rows, bits), r->columns);
    else if (stated->method == MK_METHOD_GPTQ || stated->method == MK_METHOD_AUTO_ROUND)
        bits = attach_gptq_codes(r, stated);
    else
        mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' needs a quantization_config whose quant_method is gptq, awq or "
                  "auto-round",
                  r->weights->name);
    int64_t group = mk_group_size(r);
    int64_t groups = mk_ceil_div(r->columns, group);
    const struct mk_tensor *zeros = mk_require(r->scope, r->stack->stem.text, ".qzeros");
    r->stack->first.matrix.group_columns = group;
    mk_check_type(r->scope, zeros, "I32");
    mk_attach_transposed(r->scope, r->stack, MK_SCALES, r->scales, (moekit_format)r->scales->format,
                         r->rows, groups);
    mk_attach_transposed(r->scope, r->stack, MK_OFFSETS, zeros, MOEKIT_I32, words(r->rows, bits),
                         groups);
}
