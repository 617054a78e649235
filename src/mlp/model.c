/* Creates and frees a model, and gives access to its parameters. */
#include "mlp/model.h"

#include "base/random.h"
#include "base/sized.h"
#include "layer/routing_spec.h"
#include <stdatomic.h>
#include <stdlib.h>

static void carve(void *object, struct mk_arena *arena) {
    moekit_mlp *mlp = object;
    int64_t floats = mk_mlp_floats(&mlp->spec);
    mlp->values = MK_TAKE(arena, float, floats);
    mlp->gradients = MK_TAKE(arena, float, floats);
    mlp->means = MK_TAKE(arena, float, floats);
    mlp->squares = MK_TAKE(arena, float, floats);
}

static moekit_status build(moekit_mlp *mlp, const moekit_options *options, moekit_error *error) {
    MK_TRY(mk_settings_init(&mlp->settings, options, error));
    if (mlp->settings.quantize || mlp->settings.cache)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "an MLP model stays in memory as f32: it takes no %s",
                       mlp->settings.cache ? "cache" : "quantize");
    mlp->settings = mk_unquantized_settings(&mlp->settings);
    if (mlp->settings.precision == MOEKIT_PRECISION_REFERENCE)
        mlp->settings.kernels.norm = mk_norm_reference;
    mlp->routing = (moekit_routing){.experts = mlp->spec.experts,
                                    .top_k = mlp->spec.top_k,
                                    .renormalize = mlp->spec.renormalize};
    MK_TRY(mk_routing_complete(&mlp->routing, error));
    return mk_pages_carve(&mlp->pages, carve, mlp, error);
}

moekit_status mk_mlp_allocate(const moekit_mlp_spec *spec, const moekit_options *options,
                              moekit_mlp **mlp, moekit_error *error) {
    static _Atomic int64_t serials;
    moekit_mlp *made = calloc(1, sizeof *made);
    if (!made) return mk_fail_memory(error, "a model");
    made->spec = *spec;
    made->serial = ++serials;
    moekit_status status = build(made, options, error);
    if (status == MOEKIT_OK) *mlp = made;
    else moekit_mlp_free(made);
    return status;
}

/* This uses only operations that IEEE 754 rounds exactly, so that every machine gets the same
 * bits. */
static void initialize(const struct mk_mlp_tensor *tensor, uint64_t *state, float *values) {
    float bound = 1 / sqrtf((float)tensor->linear.columns);
    for (int64_t i = 0; i < tensor->parameter.count; i++) {
        if (tensor->role >= MK_MLP_GAIN) values[i] = tensor->role == MK_MLP_GAIN ? 1 : 0;
        else values[i] = ((float)(mk_random_bits(state) >> 40) * 0x1p-23F - 1) * bound;
    }
}

moekit_status moekit_mlp_create(const moekit_mlp_spec *spec, int64_t seed,
                                const moekit_options *options, moekit_mlp **mlp,
                                moekit_error *error) {
    MK_REQUIRE(mlp, error);
    *mlp = NULL;
    moekit_mlp_spec ours;
    MK_TRY(mk_sized_read(&ours, sizeof ours, spec, "spec", error));
    MK_TRY(mk_mlp_spec_complete(&ours, error));
    MK_TRY(mk_mlp_allocate(&ours, options, mlp, error));
    uint64_t state = (uint64_t)seed;
    for (int64_t i = 0; i < mk_mlp_tensor_count(&ours); i++) {
        struct mk_mlp_tensor tensor = mk_mlp_tensor(&ours, i);
        initialize(&tensor, &state, (*mlp)->values + tensor.place);
    }
    return MOEKIT_OK;
}

void moekit_mlp_describe(const moekit_mlp *mlp, moekit_mlp_spec *spec) {
    if (mlp && spec) MK_SIZED_FILL(moekit_mlp_spec, spec, &mlp->spec);
}

void moekit_mlp_free(moekit_mlp *mlp) {
    if (mlp) mk_pages_free(&mlp->pages);
    free(mlp);
}

int64_t moekit_mlp_parameter_count(const moekit_mlp *mlp) {
    return mlp ? mk_mlp_tensor_count(&mlp->spec) : 0;
}

moekit_status moekit_mlp_parameter_at(moekit_mlp *mlp, int64_t index,
                                      moekit_mlp_parameter *parameter, moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(parameter, error);
    MK_TRY(mk_check_range("index", index, 0, mk_mlp_tensor_count(&mlp->spec) - 1, error));
    struct mk_mlp_tensor tensor = mk_mlp_tensor(&mlp->spec, index);
    tensor.parameter.values = mlp->values + tensor.place;
    tensor.parameter.gradient = mlp->gradients + tensor.place;
    MK_SIZED_FILL(moekit_mlp_parameter, parameter, &tensor.parameter);
    return MOEKIT_OK;
}

moekit_status moekit_mlp_parameter_named(moekit_mlp *mlp, const char *name,
                                         moekit_mlp_parameter *parameter, moekit_error *error) {
    MK_REQUIRE(mlp, error);
    MK_REQUIRE(name, error);
    int64_t index = mk_mlp_tensor_index(&mlp->spec, name);
    if (index < 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the model has no parameter '%.255s'", name);
    return moekit_mlp_parameter_at(mlp, index, parameter, error);
}

void moekit_mlp_clear_gradients(moekit_mlp *mlp) {
    if (mlp) memset(mlp->gradients, 0, mk_mlp_floats(&mlp->spec) * sizeof(float));
}
