/* Creates a residual from a description, and frees it. */
#include "residual/residual.h"

#include "base/sized.h"
#include "ops/norm.h"
#include "store/reader.h"
#include <stdlib.h>

enum { MOST_ITERATIONS = 1000 };

static const char *const part_names[MK_RESIDUAL_PARTS] = {"down", "inject",   "up",       "mix",
                                                          "norm", "mix_base", "mix_scale"};

static moekit_status check_numbers(const moekit_residual_spec *spec, moekit_error *error) {
    MK_TRY(mk_check_range("kind", spec->kind, 0, MOEKIT_RESIDUAL_SINKHORN, error));
    MK_TRY(mk_check_range("the number of streams", spec->streams, 1, MOEKIT_MAX_STREAMS, error));
    MK_TRY(mk_check_not_negative("epsilon", spec->epsilon, error));
    if (spec->kind == MOEKIT_RESIDUAL_GATED) return MOEKIT_OK;
    MK_TRY(mk_check_range("iterations", spec->iterations, 1, MOST_ITERATIONS, error));
    return mk_check_not_negative("sinkhorn_epsilon", spec->sinkhorn_epsilon, error);
}

bool mk_residual_shape(const moekit_residual_spec *spec, int64_t hidden, int64_t rank,
                       enum mk_residual_part part, int64_t shape[2]) {
    int64_t width = spec->streams * hidden;
    int64_t mixes = spec->streams * (spec->streams + 2);
    const int64_t shapes[][MK_RESIDUAL_PARTS][2] = {
        [MOEKIT_RESIDUAL_GATED] = {[MK_RESIDUAL_DOWN] = {rank, width},
                                   [MK_RESIDUAL_INJECT] = {spec->streams, width},
                                   [MK_RESIDUAL_UP] = {width, rank},
                                   [MK_RESIDUAL_NORM] = {1, width}},
        [MOEKIT_RESIDUAL_SINKHORN] = {[MK_RESIDUAL_MIX] = {mixes, width},
                                      [MK_RESIDUAL_NORM] = {1, hidden},
                                      [MK_RESIDUAL_MIX_BASE] = {1, mixes},
                                      [MK_RESIDUAL_MIX_SCALE] = {1, 3}},
    };
    memcpy(shape, shapes[spec->kind][part], 2 * sizeof *shape);
    return shape[0] > 0;
}

static moekit_status complete(struct mk_residual_description *description,
                              moekit_residual_info *info, moekit_error *error) {
    const moekit_residual_spec *spec = &description->spec;
    MK_TRY(check_numbers(spec, error));
    bool gated = spec->kind == MOEKIT_RESIDUAL_GATED;
    int64_t streams = spec->streams;
    int64_t norm_length = description->parts[MK_RESIDUAL_NORM].matrix.columns;
    MK_TRY(mk_check_range("the norm's length", norm_length, 1, MOEKIT_MAX_DIMENSION, error));
    *info =
        (moekit_residual_info){.size = sizeof *info,
                               .streams = streams,
                               .hidden = gated ? mk_ceil_div(norm_length, streams) : norm_length,
                               .gates = gated ? streams : streams * (streams + 2),
                               .kind = spec->kind,
                               .needs_pre = !gated && spec->needs_pre};
    int64_t rank = mk_max(1, description->parts[MK_RESIDUAL_DOWN].matrix.rows);
    for (int part = 0; part < MK_RESIDUAL_PARTS; part++) {
        int64_t shape[2];
        struct mk_source *source = &description->parts[part];
        moekit_status status = MOEKIT_OK;
        if (mk_residual_shape(spec, info->hidden, rank, part, shape))
            status = mk_source_complete(source, shape[0], shape[1], false, error);
        else if (mk_source_exists(source))
            status = mk_fail(error, MOEKIT_ERR_ARGUMENT, "this kind has none");
        if (status != MOEKIT_OK) mk_add_context(error, "the residual's %s", part_names[part]);
        MK_TRY(status);
    }
    return MOEKIT_OK;
}

static moekit_status read_vectors(moekit_residual *residual,
                                  const struct mk_residual_description *description,
                                  moekit_error *error) {
    for (int part = MK_RESIDUAL_MATRICES; part < MK_RESIDUAL_PARTS; part++) {
        const struct mk_source *source = &description->parts[part];
        if (!mk_source_exists(source)) continue;
        float *values = residual->vectors[part] = malloc(source->matrix.columns * sizeof(float));
        if (!values) return mk_fail_memory(error, part_names[part]);
        MK_TRY(mk_read_floats(source, values, error));
        if (part != MK_RESIDUAL_NORM || !description->spec.norm_less_one) continue;
        for (int64_t i = 0; i < source->matrix.columns; i++) values[i] += 1;
    }
    return MOEKIT_OK;
}

static moekit_status build(moekit_residual *residual, struct mk_residual_description *description,
                           const moekit_options *options, moekit_error *error) {
    MK_TRY(mk_settings_init_with_device(&residual->settings, options, error));
    residual->settings = mk_unquantized_settings(&residual->settings);
    MK_TRY(complete(description, &residual->info, error));
    residual->spec = description->spec;
    bool reference = residual->settings.precision == MOEKIT_PRECISION_REFERENCE;
    residual->rule = reference ? &mk_gated_stepwise_rule : &mk_gated_rule;
    if (residual->info.kind == MOEKIT_RESIDUAL_SINKHORN) residual->rule = &mk_sinkhorn_rule;
    MK_TRY(read_vectors(residual, description, error));
    MK_TRY(mk_store_create(&residual->store, MK_RESIDUAL_MATRICES, error));
    for (int part = 0; part < MK_RESIDUAL_MATRICES; part++)
        residual->store.weights[part].source = description->parts[part];
    if (residual->settings.device)
        return mk_offload_of(residual->settings.device)->adopt_residual(residual, error);
    return mk_pack_all(&residual->settings, &residual->store, error);
}

moekit_status mk_residual_create(struct mk_residual_description *description, struct mk_owner owner,
                                 const moekit_options *options, moekit_residual **residual,
                                 moekit_error *error) {
    *residual = calloc(1, sizeof **residual);
    if (!*residual) {
        mk_release(owner);
        return mk_fail_memory(error, "a residual");
    }
    (*residual)->owner = owner;
    moekit_status status = build(*residual, description, options, error);
    if (status == MOEKIT_OK) return MOEKIT_OK;
    moekit_residual_free(*residual);
    *residual = NULL;
    return status;
}

moekit_status moekit_residual_create(const moekit_residual_spec *spec,
                                     const moekit_options *options, moekit_residual **residual,
                                     moekit_error *error) {
    MK_REQUIRE(residual, error);
    *residual = NULL;
    struct mk_residual_description description = {0};
    moekit_residual_spec *given = &description.spec;
    MK_TRY(mk_sized_read(given, sizeof *given, spec, "spec", error));
    const moekit_matrix *matrices[] = {given->down, given->inject,   given->up,       given->mix,
                                       given->norm, given->mix_base, given->mix_scale};
    for (int part = 0; part < MK_RESIDUAL_PARTS; part++) {
        if (!matrices[part]) continue;
        moekit_status status =
            mk_source_from_matrix(&description.parts[part], matrices[part], error);
        if (status != MOEKIT_OK) mk_add_context(error, "the residual's %s", part_names[part]);
        MK_TRY(status);
    }
    return mk_residual_create(&description, (struct mk_owner){0}, options, residual, error);
}

void moekit_residual_describe(const moekit_residual *residual, moekit_residual_info *info) {
    if (residual && info) MK_SIZED_FILL(moekit_residual_info, info, &residual->info);
}

void moekit_residual_free(moekit_residual *residual) {
    if (!residual) return;
    if (residual->offloaded) mk_offload_of(residual->settings.device)->release_residual(residual);
    mk_store_free(&residual->store);
    for (int part = 0; part < MK_RESIDUAL_PARTS; part++) free(residual->vectors[part]);
    mk_release(residual->owner);
    free(residual);
}
