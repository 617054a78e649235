/* Colibri's conversions of GLM. They store the codes and the scales as flat arrays, whose two
 * lengths tell the format. */
#include "base/numbers.h"
#include "family/families.h"
#include "family/hf_layouts.h"

/* In the order in which Colibri itself tries them. */
static const struct packing {
    const char *name; /* as a file's metadata spells it */
    moekit_format format;
    int bits;
    int group; /* 0: a whole row */
} packings[] = {
    {"int8-row", MOEKIT_INT8, 8, 0},        {"int4-row", MOEKIT_UINT4, 4, 0},
    {"int4-grouped", MOEKIT_UINT4, 4, 16},  {"int4-grouped", MOEKIT_UINT4, 4, 32},
    {"int4-grouped", MOEKIT_UINT4, 4, 48},  {"int4-grouped", MOEKIT_UINT4, 4, 64},
    {"int4-grouped", MOEKIT_UINT4, 4, 96},  {"int4-grouped", MOEKIT_UINT4, 4, 128},
    {"int4-grouped", MOEKIT_UINT4, 4, 192}, {"int4-grouped", MOEKIT_UINT4, 4, 256},
    {"int2-row", MOEKIT_UINT2, 2, 0},
};

static bool has_lengths(const struct mk_reading *r, int64_t row_bytes, int64_t scales) {
    return r->weights->elements == r->rows * row_bytes && r->scales->elements == scales;
}

static const struct packing *find_packing(const struct mk_reading *r, const char *stamp) {
    for (const struct packing *p = packings; p < packings + MK_COUNT(packings); p++) {
        int64_t groups = p->group ? mk_ceil_div(r->columns, p->group) : 1;
        if (has_lengths(r, mk_ceil_div(r->columns * p->bits, 8), r->rows * groups) &&
            (!stamp || strcmp(stamp, p->name) == 0))
            return p;
    }
    return NULL;
}

static const char *unsupported_format(const struct mk_reading *r) {
    int64_t blocks = mk_ceil_div(r->rows, 128) * mk_ceil_div(r->columns, 128);
    int64_t groups = mk_ceil_div(r->columns, 64);
    if (has_lengths(r, r->columns, blocks)) return "FP8";
    if (has_lengths(r, groups * 24, r->rows * groups)) return "int3";
    if (has_lengths(r, mk_ceil_div(r->columns, 256) * 98, 1)) return "E8 lattice";
    return NULL;
}

static void refuse_lengths(const struct mk_reading *r, const char *stamp) {
    const char *format = stamp ? stamp : unsupported_format(r);
    if (format)
        mk_refuse(r->scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' is in Colibri's %.60s format, which is not supported",
                  r->weights->name, format);
    else
        mk_refuse(r->scope, MOEKIT_ERR_FORMAT,
                  "tensor '%s' has %" PRId64 " bytes and %" PRId64
                  " scales, which fit no Colibri format for the shape [%" PRId64 ", %" PRId64 "]",
                  r->weights->name, r->weights->elements, r->scales->elements, r->rows, r->columns);
}

void mk_read_colibri(const struct mk_reading *reading) {
    const struct mk_catalog *catalog = reading->scope->catalog;
    const struct mk_hf_family *family = &catalog->family->hf;
    if (!family->colibri || reading->stack->count) {
        mk_refuse(reading->scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' belongs to a Colibri conversion, whose packing is known only for "
                  "glm_moe_dsa with a tensor for each expert",
                  reading->scales->name);
        return;
    }
    const char *stamp =
        mk_json_string(mk_json_member(catalog->checkpoint.stamps, reading->weights->name));
    const struct packing *packing = find_packing(reading, stamp);
    if (!packing) {
        refuse_lengths(reading, stamp);
        return;
    }
    mk_set_part(reading->stack, MK_WEIGHTS, reading->weights, packing->format, reading->rows);
    mk_set_part(reading->stack, MK_SCALES, reading->scales, MOEKIT_F32, reading->rows);
    reading->stack->first.matrix.group_columns = mk_min(packing->group, reading->columns);
}
