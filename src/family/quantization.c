#include "family/quantization.h"

#include "base/numbers.h"
#include "family/keys.h"

static const char *const method_names[] = {
    [MK_METHOD_FP8] = "fp8",
    [MK_METHOD_MXFP4] = "mxfp4",
    [MK_METHOD_MXFP8] = "mxfp8",
    [MK_METHOD_MODELOPT] = "modelopt",
    [MK_METHOD_COMPRESSED_TENSORS] = "compressed-tensors",
    [MK_METHOD_GPTQ] = "gptq",
    [MK_METHOD_AWQ] = "awq",
    [MK_METHOD_AUTO_ROUND] = "auto-round",
    [MK_METHOD_BITSANDBYTES] = "bitsandbytes",
    [MK_METHOD_UNSTATED] = NULL,
};

/* With any of these, the stored weights alone do not give the result, though every tensor has its
 * usual name and shape. */
static void refuse_transforms(struct mk_keys keys) {
    static const char *const rotations[] = {"transform_config", "rotation", "rotation_config",
                                            "hadamard_config", "spinquant_config"};
    for (int64_t i = 0; i < MK_COUNT(rotations); i++)
        if (mk_json_is_set(mk_key(keys, rotations[i])))
            mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                      "key '%s' is set: rotated weights are not supported", rotations[i]);
    if (mk_json_is_set(mk_key(keys, "adapter")))
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'adapter' is set: weights that an adapter corrects are not supported");
}

static void read_block(struct mk_keys keys, const char *name, struct mk_quantization *result) {
    json_object *list = mk_key_list(keys, name);
    if (!list) return;
    int64_t *sizes[] = {&result->block_rows, &result->block_columns};
    for (int i = 0; i < 2; i++) {
        double size = json_object_get_double(json_object_array_get_idx(list, i));
        *sizes[i] = size >= 1 && size <= MOEKIT_MAX_DIMENSION ? (int64_t)size : 0;
        if (mk_json_length(list) != 2 || *sizes[i] == 0 || (double)*sizes[i] != size)
            mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                      "key '%s' must be a list of two positive whole numbers", name);
    }
}

static void read_group_size(struct mk_keys keys, struct mk_quantization *result) {
    int64_t size = mk_key_integer(keys, "group_size", 0, -1, MOEKIT_MAX_DIMENSION);
    for (int i = 0; i < result->group_size_count; i++)
        if (result->group_sizes[i] == size) return;
    if (result->group_size_count < MK_MAX_GROUP_SIZES)
        result->group_sizes[result->group_size_count++] = size;
    else
        mk_refuse(keys.scope, MOEKIT_ERR_LIMIT,
                  "key 'group_size' takes more values than the limit of %d", MK_MAX_GROUP_SIZES);
}

static void require_four_bits(struct mk_keys keys) {
    int64_t bits = mk_key_integer(keys, "bits", 4, 1, 64);
    if (bits != 4)
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'bits' is %" PRId64 ", but AWQ is supported with 4 bits only", bits);
}

/* Overrides pick their modules by Python's regular expressions. This notes what they allow, and the
 * tensors decide the rest. */
static void read_overrides(struct mk_keys overrides, struct mk_quantization *result) {
    if (!overrides.object) return;
    bool symmetric = result->symmetry == MK_ALL_SYMMETRIC;
    json_object_iter entry;
    json_object_object_foreachC(overrides.object, entry) {
        struct mk_keys keys = {overrides.scope, entry.val, .prefix = ""};
        result->bits = 0;
        result->reordered = false;
        if (mk_key_integer(keys, "bits", 4, 1, 64) >= 16) continue; /* it is not quantised */
        refuse_transforms(keys);
        mk_key_choice(keys, "data_type", MK_CHOICES("int", "int_sym", "int_asym"));
        read_group_size(keys, result);
        if (mk_key_flag(keys, "sym", symmetric) != symmetric) result->symmetry = MK_SOME_SYMMETRIC;
    }
}

/* Reads the keys that GPTQ and AutoRound share. */
static void read_codes(struct mk_keys keys, const char *overrides, struct mk_quantization *result) {
    result->bits = mk_key_integer(keys, "bits", 4, 1, 64);
    if (result->bits != 8 && (result->bits < 2 || result->bits > 4))
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'bits' is %" PRId64 ", but must be 2, 3, 4 or 8", result->bits);
    read_group_size(keys, result);
    result->symmetry = mk_key_flag(keys, "sym", true) ? MK_ALL_SYMMETRIC : MK_NONE_SYMMETRIC;
    result->reordered = mk_key_flag(keys, "desc_act", false) && result->group_sizes[0] != -1;
    read_overrides(mk_key_object(keys, overrides), result);
}

static void read_gptq(struct mk_keys keys, struct mk_quantization *result) {
    const char *format_key = mk_key(keys, "checkpoint_format") ? "checkpoint_format" : "format";
    result->exact_zero_points = mk_key_choice(keys, format_key, MK_CHOICES("gptq", "gptq_v2")) == 1;
    read_codes(keys, "dynamic", result);
}

static void read_auto_round(struct mk_keys keys, struct mk_quantization *result) {
    enum { LESS_ONE, EXACT, EXACT_WITH_GROUPS, AWQ };
    static const char *const packings[] = {[LESS_ONE] = "auto_round:auto_gptq",
                                           [EXACT] = "auto_round",
                                           [EXACT_WITH_GROUPS] = "auto_round:gptqmodel",
                                           [AWQ] = "auto_round:auto_awq",
                                           NULL};
    mk_key_choice(keys, "data_type", MK_CHOICES("int", "int_sym", "int_asym"));
    read_codes(keys, "extra_config", result);
    int packing = mk_key_choice(keys, "packing_format", packings);
    result->exact_zero_points = packing != LESS_ONE;
    if (packing == AWQ) result->method = MK_METHOD_AWQ;
    if (!mk_key(keys, "packing_format") && result->symmetry != MK_ALL_SYMMETRIC)
        mk_refuse(
            keys.scope, MOEKIT_ERR_FORMAT,
            "key 'packing_format' is missing, and nothing else says how zero points are stored");
}

static void read_awq(struct mk_keys keys, struct mk_quantization *result) {
    require_four_bits(keys);
    mk_key_choice(keys, "version", MK_CHOICES("gemm"));
    mk_key_choice(keys, "format", MK_CHOICES("gemm"));
    if (!mk_key_flag(keys, "zero_point", true))
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'zero_point' is false: AWQ without zero points is not supported");
    read_group_size(keys, result);
    read_overrides(mk_key_object(keys, "dynamic"), result);
}

static struct mk_quantization read_scheme(struct mk_keys weights) {
    struct mk_quantization scheme = {.method = MK_METHOD_COMPRESSED_TENSORS};
    const char *order = mk_json_string(mk_key(weights, "actorder"));
    read_block(weights, "block_structure", &scheme);
    scheme.bits = mk_key_integer(weights, "num_bits", 0, 1, 64);
    scheme.asymmetric = !mk_key_flag(weights, "symmetric", true);
    scheme.reordered = order && strcmp(order, "group") == 0;
    if (scheme.bits != 0 && scheme.bits != 4 && scheme.bits != 8)
        mk_refuse(weights.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'num_bits' is %" PRId64 ", but compressed-tensors is supported with 4 or 8",
                  scheme.bits);
    return scheme;
}

/* Schemes pick their modules by patterns. This keeps what all schemes agree on, and the tensors'
 * shapes decide the rest. */
static void merge_scheme(struct mk_quantization *result, struct mk_quantization scheme) {
    if (result->bits != scheme.bits) result->bits = 0;
    result->asymmetric &= scheme.asymmetric;
    result->reordered &= scheme.reordered;
    if (result->block_rows) return;
    result->block_rows = scheme.block_rows;
    result->block_columns = scheme.block_columns;
}

static void read_compressed_tensors(struct mk_keys keys, struct mk_quantization *result) {
    mk_key_choice(keys, "format",
                  MK_CHOICES("float-quantized", "int-quantized", "naive-quantized",
                             "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                             "mxfp8-quantized", "mixed-precision"));
    struct mk_keys groups = mk_key_object(keys, "config_groups");
    if (!groups.object) return;
    bool first = true;
    json_object_iter group;
    json_object_object_foreachC(groups.object, group) {
        struct mk_keys weights = mk_key_object(mk_key_object(groups, group.key), "weights");
        if (!weights.object) continue;
        if (first) *result = read_scheme(weights);
        else merge_scheme(result, read_scheme(weights));
        read_group_size(weights, result);
        first = false;
    }
}

/* The members that are objects override the settings for one module each. */
static void read_mlx(struct mk_keys keys) {
    static const char *const modes[] = {"affine", "mxfp4", "mxfp8", "nvfp4", NULL};
    if (!keys.object) return;
    refuse_transforms(keys);
    mk_key_choice(keys, "mode", modes);
    json_object_iter module;
    json_object_object_foreachC(keys.object, module) {
        mk_key_choice((struct mk_keys){keys.scope, module.val, .prefix = ""}, "mode", modes);
    }
}

/* A multimodal config has the object at its top or within text_config. */
static struct mk_keys find_object(struct mk_scope *scope, const char *name) {
    struct mk_keys top = {scope, scope->catalog->checkpoint.keys, .prefix = ""};
    return mk_key_object(mk_key(top, name) ? top : mk_keys_of(scope), name);
}

struct mk_quantization mk_read_quantization(struct mk_scope *scope) {
    struct mk_quantization result = {.method = MK_METHOD_UNSTATED};
    read_mlx(find_object(scope, "quantization"));
    struct mk_keys keys = find_object(scope, "quantization_config");
    refuse_transforms(keys);
    if (mk_key(keys, "quant_method"))
        result.method = (enum mk_quant_method)mk_key_choice(keys, "quant_method", method_names);
    switch (result.method) {
    case MK_METHOD_FP8:
        mk_key_choice(keys, "fmt", MK_CHOICES("e4m3"));
        read_block(keys, "weight_block_size", &result);
        break;
    case MK_METHOD_MXFP8:
        result.block_rows = 1;
        result.block_columns = 32;
        read_block(keys, "weight_block_size", &result);
        break;
    case MK_METHOD_MODELOPT:
        mk_key_choice(keys, "quant_algo",
                      MK_CHOICES("NVFP4", "W4A16_NVFP4", "FP8", "MXFP8", "MIXED_PRECISION"));
        break;
    case MK_METHOD_COMPRESSED_TENSORS: read_compressed_tensors(keys, &result); break;
    case MK_METHOD_GPTQ: read_gptq(keys, &result); break;
    case MK_METHOD_AWQ: read_awq(keys, &result); break;
    case MK_METHOD_AUTO_ROUND: read_auto_round(keys, &result); break;
    case MK_METHOD_BITSANDBYTES:
        if (mk_key_flag(keys, "load_in_8bit", false))
            mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                      "key 'load_in_8bit' is true, but of bitsandbytes only NF4 is supported");
        mk_key_choice(keys, "bnb_4bit_quant_type", MK_CHOICES("nf4"));
        break;
    case MK_METHOD_MXFP4:
    case MK_METHOD_UNSTATED: break;
    }
    return result;
}
