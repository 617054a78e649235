#include "family/optional_parts.h"

#include "family/hf_layouts.h"
#include <math.h>

static void rescale(struct mk_source *source, float multiplier) {
    source->multiplier = multiplier * (source->rescaled ? source->multiplier : 1);
    source->rescaled = true;
}

static int64_t read_latent(struct mk_scope *scope, const struct mk_optional_parts *parts,
                           struct mk_description *description) {
    struct mk_keys keys = mk_keys_of(scope);
    const char *key = parts->latent_key ? parts->latent_key : "moe_latent_size";
    int64_t latent = mk_key_integer(keys, key, 0, 0, MOEKIT_MAX_DIMENSION);
    if (latent == 0) return parts->hidden;
    if (!parts->latent_key) {
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "key '%s%s' is set, but moekit knows no latent experts in %s models", keys.prefix,
                  key, scope->catalog->family_name);
        return latent;
    }
    struct mk_name in = mk_in_block(parts->block, parts->names.latent_in);
    struct mk_name out = mk_in_block(parts->block, parts->names.latent_out);
    if (!mk_hf_has_matrix(scope, in.text)) {
        struct mk_name name = mk_full_name(scope, in.text, ".weight");
        mk_refuse(scope, MOEKIT_ERR_FORMAT, "key '%s%s' is set, but tensor '%s' is missing",
                  keys.prefix, key, name.text);
    }
    description->latent_in = mk_read_matrix(scope, in, latent, parts->hidden);
    description->latent_out = mk_read_matrix(scope, out, parts->hidden, latent);
    return latent;
}

/* A gain has one row, or `most_rows`. */
static struct mk_source read_gain(struct mk_scope *scope, struct mk_name name, int64_t most_rows,
                                  int64_t width) {
    const struct mk_tensor *gain = mk_require(scope, name.text, "");
    int64_t rows = gain && gain->ndim > 1 && gain->elements > width ? most_rows : 1;
    struct mk_stack stack = mk_stack_start(name, 0, rows, width);
    mk_attach(scope, &stack, MK_WEIGHTS, gain, mk_float_format(scope, gain), rows, width);
    return stack.first;
}

static struct mk_norm_source read_norm(struct mk_scope *scope,
                                       const struct mk_optional_parts *parts,
                                       enum mk_norm_place place, int64_t width, int64_t experts) {
    const struct mk_family *family = scope->catalog->family;
    bool of_outputs = place == MK_OUTPUT_NORM;
    struct mk_norm_source norm = {.present = true,
                                  .gain_first = of_outputs && family->output_gain_first,
                                  .epsilon = of_outputs ? parts->output_epsilon : parts->epsilon};
    const char *name = parts->names.norms[place];
    if (!*name) return norm;
    norm.gain = read_gain(scope, mk_in_block(parts->block, name), of_outputs ? experts : 1, width);
    norm.gain_offset = parts->gain_offset;
    if (place == MK_ROUTER_NORM && family->router_gain_over_root)
        rescale(&norm.gain, 1 / sqrtf((float)width));
    return norm;
}

int64_t mk_read_optional_parts(struct mk_scope *scope, const struct mk_optional_parts *parts,
                               struct mk_description *description) {
    int64_t width = read_latent(scope, parts, description);
    for (enum mk_norm_place place = 0; place < MK_NORM_PLACES; place++) {
        bool is_latent = place == MK_INPUT_NORM || place == MK_OUTPUT_NORM || place == MK_SUM_NORM;
        if (parts->names.norms[place])
            description->norms[place] =
                read_norm(scope, parts, place, is_latent ? width : parts->hidden,
                          description->routing.experts);
    }
    return width;
}

static struct mk_source *down_of(struct mk_description *description, int64_t expert) {
    return &description->experts[expert].projections[MOEKIT_DOWN];
}

/* A matrix's multiplier would leave its bias as it is, and two biases cannot be one part. */
static struct mk_source *unbiased_down(struct mk_scope *scope, struct mk_description *description,
                                       int64_t expert) {
    struct mk_source *down = down_of(description, expert);
    if (down->places[MK_BIAS].file)
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "a down matrix has a bias, which has no known place in a %s layer",
                  scope->catalog->family_name);
    return down;
}

void mk_blend_with_shared(struct mk_scope *scope, enum mk_shared_blend blend,
                          struct mk_description *description) {
    int64_t shared = description->routing.experts;
    if (blend == MK_SUM || !mk_scope_ok(scope) || !mk_source_exists(down_of(description, shared)))
        return;
    for (int64_t expert = 0; expert <= shared; expert++)
        rescale(unbiased_down(scope, description, expert),
                blend == MK_AVERAGE ? 0.5F : sqrtf(0.5F));
}

void mk_scale_experts(struct mk_scope *scope, const struct mk_tensor *scales,
                      struct mk_description *description) {
    int64_t experts = description->routing.experts;
    mk_check_shape(scope, scales, MK_AXES(experts));
    for (int64_t expert = 0; expert < experts && mk_scope_ok(scope); expert++)
        rescale(unbiased_down(scope, description, expert), mk_read_number(scope, scales, expert));
}

void mk_add_output_bias(struct mk_scope *scope, const struct mk_tensor *bias,
                        struct mk_description *description) {
    for (int64_t expert = 0; expert < description->routing.experts && mk_scope_ok(scope);
         expert++) {
        struct mk_stack stack = {.first = *unbiased_down(scope, description, expert)};
        mk_attach_floats(scope, &stack, MK_BIAS, bias, stack.first.matrix.rows);
        *down_of(description, expert) = stack.first;
    }
}
