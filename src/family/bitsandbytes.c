/* bitsandbytes' NF4. A tensor's weights are one flat stream of codes, and a tensor of JSON text
 * beside them gives their shape and block sizes. */
#include "base/numbers.h"
#include "checkpoint/json.h"
#include "family/hf_layouts.h"
#include "family/keys.h"
#include "format/format.h"

enum { MOST_STATE_BYTES = 4096 };

/* Returns a companion of `count` elements, or NULL after a refusal. */
static const struct mk_tensor *require_flat(const struct mk_reading *r, const char *suffix,
                                            const char *type, int64_t count) {
    const struct mk_tensor *tensor = mk_require(r->scope, r->stack->stem.text, suffix);
    mk_check_type(r->scope, tensor, type);
    mk_check_shape(r->scope, tensor, MK_AXES(count));
    return mk_scope_ok(r->scope) ? tensor : NULL;
}

static struct mk_place place_of(const struct mk_tensor *tensor) {
    return tensor ? (struct mk_place){tensor->file, tensor->offset} : (struct mk_place){0};
}

/* Some of bitsandbytes' kernels read this table and others have it built in, so another one has no
 * single meaning. */
static void check_table(const struct mk_reading *r) {
    const struct mk_tensor *tensor = require_flat(r, ".weight.quant_map", "F32", 16);
    const struct mk_layout *nf4 = &mk_format(MOEKIT_NF4)->layout;
    float values[16];
    if (!tensor) return;
    r->scope->status =
        mk_file_read(tensor->file, tensor->offset, sizeof values, values, r->scope->error);
    for (int i = 0; i < 16 && mk_scope_ok(r->scope); i++)
        if (!(fabsf(values[i] - nf4->exact_table[i] * nf4->unit) < 1e-6F))
            mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED, "tensor '%s' is not the table of NF4",
                      tensor->name);
}

static void check_stated_shape(const struct mk_reading *r, json_object *shape) {
    struct mk_tensor stated = {.name = r->weights->name, .ndim = (int)mk_json_length(shape)};
    for (int i = 0; i < mk_min(stated.ndim, MK_KEPT_NDIM); i++)
        stated.shape[i] = json_object_get_int64(json_object_array_get_idx(shape, i));
    mk_check_shape(r->scope, &stated, MK_AXES(r->stack->count, r->rows, r->columns));
    if (r->stack->transposed || r->columns % 2)
        mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' is NF4 with %s, which is not supported", r->weights->name,
                  r->stack->transposed ? "its inputs as rows" : "rows that share a byte");
}

static void read_nested(const struct mk_reading *r, struct mk_keys state, int64_t scales,
                        struct mk_flat_scales *flat) {
    json_object *offset = mk_key(state, "nested_offset");
    mk_key_choice(state, "nested_dtype", MK_CHOICES("float32"));
    flat->nested_group = mk_key_size(state, "nested_blocksize", MOEKIT_MAX_DIMENSION);
    flat->offset = (float)json_object_get_double(offset);
    if (!json_object_is_type(offset, json_type_double) &&
        !json_object_is_type(offset, json_type_int))
        mk_refuse(r->scope, MOEKIT_ERR_FORMAT, "key 'nested_offset' must be a number");
    flat->nested_scales = place_of(
        require_flat(r, ".weight.nested_absmax", "F32", mk_ceil_div(scales, flat->nested_group)));
    flat->map = place_of(require_flat(r, ".weight.nested_quant_map", "F32", MK_SCALE_MAP_ENTRIES));
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static void read_with_state(const struct mk_reading *r, struct mk_keys state) {
    struct mk_source *source = &r->stack->first;
    struct mk_flat_scales *flat = &source->flat_scales;
    int64_t matrices = mk_max(r->stack->count, 1);
    int64_t weights = matrices * r->rows * r->columns;
    mk_key_choice(state, "quant_type", MK_CHOICES("nf4"));
    check_stated_shape(r, mk_key_list(state, "shape"));
    check_table(r);
    if (r->weights->bytes != weights / 2)
        mk_refuse(r->scope, MOEKIT_ERR_FORMAT,
                  "tensor '%s' has %" PRId64 " bytes, but its NF4 weights take %" PRId64,
                  r->weights->name, r->weights->bytes, weights / 2);
    flat->group = mk_key_size(state, "blocksize", MOEKIT_MAX_DIMENSION);
    flat->origin = r->weights->offset;
    int64_t scales = mk_ceil_div(weights, flat->group);
    bool nested = mk_key(state, "nested_blocksize") != NULL;
    flat->scales = place_of(require_flat(r, ".weight.absmax", nested ? "U8" : "F32", scales));
    if (nested) read_nested(r, state, scales, flat);
    mk_set_part(r->stack, MK_WEIGHTS, r->weights, MOEKIT_NF4, r->rows);
    source->matrix.scales.format = MOEKIT_F32;
    source->matrix.group_columns = common_divisor(r->columns, flat->group);
}

void mk_read_bitsandbytes(const struct mk_reading *r) {
    struct mk_scope *scope = r->scope;
    const struct mk_tensor *text = r->scales;
    if (text->bytes > MOST_STATE_BYTES) {
        mk_refuse(scope, MOEKIT_ERR_LIMIT, "tensor '%s' is longer than the limit of %d bytes",
                  text->name, MOST_STATE_BYTES);
        return;
    }
    struct mk_json json;
    json_object *state = NULL;
    scope->status = mk_json_open_range(&json, text->file, text->offset, text->bytes, scope->error);
    if (mk_scope_ok(scope)) scope->status = mk_json_value(&json, &state, scope->error);
    if (mk_scope_ok(scope)) read_with_state(r, (struct mk_keys){scope, state, .prefix = ""});
    if (!mk_scope_ok(scope)) mk_add_context(scope->error, "in the NF4 state '%s'", text->name);
    json_object_put(state);
    mk_json_close(&json);
}
