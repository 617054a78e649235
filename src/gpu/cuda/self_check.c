#include "gpu/cuda/self_check.h"

#include "base/random.h"
#include <stdlib.h>

enum { HIDDEN = 384, INTERMEDIATE = 128, EXPERTS = 2, TOKENS = 40, GEMV_TOKENS = 2 };

/* Rounding to bf16 costs about 0.6%, and a wrong kernel is off by far more. */
static const float tolerance = 0.03F;

/* Each of the four kernels, with more records than stages. */
static const struct mk_cuda_tiling tilings[] = {
    {MK_CUDA_GEMV, .gate_up_warps = 2, .down_parts = 2, .prefetch_percent = 1},
    {MK_CUDA_MMA, .tile_tokens = 16, .stages = 2},
    {MK_CUDA_MMA, .tile_tokens = 48, .stages = 2},
    {MK_CUDA_WGMMA, .tile_tokens = 48, .stages = 2},
};

struct check {
    float weights[3][EXPERTS][HIDDEN * INTERMEDIATE], router[EXPERTS * HIDDEN];
    float x[TOKENS][HIDDEN], wanted[TOKENS][HIDDEN], got[TOKENS][HIDDEN];
    moekit_layer *on_cpu, *on_device;
    moekit_workspace *workspace;
};

static void fill(void *values, size_t bytes, float largest, uint64_t *seed) {
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((float *)values)[i] = largest * 0x1p-31F * (float)(int32_t)mk_random_bits(seed);
}

static moekit_status create_layer(const struct check *check, moekit_device *device,
                                  moekit_quantize quantize, moekit_layer **layer,
                                  moekit_error *error) {
    moekit_matrix matrices[3][EXPERTS];
    for (int p = 0; p < 3; p++)
        for (int e = 0; e < EXPERTS; e++)
            matrices[p][e] =
                moekit_dense_matrix(MOEKIT_F32, p == MOEKIT_DOWN ? HIDDEN : INTERMEDIATE,
                                    p == MOEKIT_DOWN ? INTERMEDIATE : HIDDEN, check->weights[p][e]);
    moekit_matrix router = moekit_dense_matrix(MOEKIT_F32, EXPERTS, HIDDEN, check->router);
    moekit_routing routing = {sizeof routing, .experts = EXPERTS, .top_k = 1};
    moekit_layer_spec spec = {sizeof spec,
                              &routing,
                              &router,
                              matrices[MOEKIT_GATE],
                              matrices[MOEKIT_UP],
                              .down = matrices[MOEKIT_DOWN]};
    moekit_options options = {sizeof options, .threads = 1, .quantize = quantize, .device = device,
                              .precision = device ? MOEKIT_PRECISION_FAST : MOEKIT_PRECISION_F32};
    moekit_layer_free(*layer);
    *layer = NULL;
    return moekit_layer_create(&spec, &options, layer, error);
}

static moekit_status check_tiling(struct check *check, const struct mk_cuda_tiling *tiling,
                                  moekit_error *error) {
    int tokens = tiling->form == MK_CUDA_GEMV ? GEMV_TOKENS : TOKENS;
    MK_TRY(moekit_forward(check->on_device, check->workspace, check->x[0], NULL, tokens,
                          check->got[0], error));
    for (int t = 0; t < tokens; t++) {
        float off = 0;
        float size = 0;
        for (int i = 0; i < HIDDEN; i++) {
            float difference = check->got[t][i] - check->wanted[t][i];
            off += difference * difference;
            size += check->wanted[t][i] * check->wanted[t][i];
        }
        if (!(off <= tolerance * tolerance * size))
            return mk_fail(error, MOEKIT_ERR_DEVICE, "token %d differs from the CPU's by %.0f%%", t,
                           100 * sqrt((double)off / size));
    }
    return MOEKIT_OK;
}

static moekit_status check_format(struct check *check, moekit_device *device,
                                  moekit_quantize quantize, moekit_error *error) {
    MK_TRY(create_layer(check, NULL, quantize, &check->on_cpu, error));
    MK_TRY(create_layer(check, device, quantize, &check->on_device, error));
    MK_TRY(moekit_forward(check->on_cpu, check->workspace, check->x[0], NULL, TOKENS,
                          check->wanted[0], error));
    for (int i = 0; i < MK_COUNT(tilings); i++) {
        const char *name = mk_cuda_form_names[tilings[i].form];
        if (!device->cuda.usable[tilings[i].form]) continue;
        device->cuda.forced = &tilings[i];
        moekit_status status = check_tiling(check, &tilings[i], error);
        device->cuda.forced = NULL;
        if (status == MOEKIT_ERR_DEVICE)
            mk_add_context(error,
                           "the %s kernels failed their self-check on %s; set "
                           "MOEKIT_CUDA_DISABLE=%s to do without them",
                           name, device->info.name, name);
        MK_TRY(status);
    }
    return MOEKIT_OK;
}

static moekit_status check_forms(moekit_device *device, moekit_error *error) {
    struct check *check = calloc(1, sizeof *check);
    if (!check) return mk_fail_memory(error, "the device's self-check");
    uint64_t seed = 1;
    fill(check->weights, sizeof check->weights, 0.1F, &seed);
    fill(check->router, sizeof check->router, 0.1F, &seed);
    fill(check->x, sizeof check->x, 2, &seed);
    moekit_status status = moekit_workspace_create(&check->workspace, error);
    if (status == MOEKIT_OK) status = check_format(check, device, MOEKIT_QUANTIZE_NONE, error);
    if (status == MOEKIT_OK) status = check_format(check, device, MOEKIT_QUANTIZE_INT4, error);
    moekit_layer_free(check->on_cpu);
    moekit_layer_free(check->on_device);
    moekit_workspace_free(check->workspace);
    free(check);
    return status;
}

/* Turns the forms that a variable of the environment lists on or off. */
static moekit_status switch_forms(const char *variable, bool on, bool *usable,
                                  moekit_error *error) {
    const char *names = getenv(variable);
    for (const char *name = names; name && *(name += strspn(name, ", "));) {
        size_t length = strcspn(name, ", ");
        int form = 0;
        while (form < MK_CUDA_FORMS && (strncmp(name, mk_cuda_form_names[form], length) != 0 ||
                                        mk_cuda_form_names[form][length]))
            form++;
        if (form == MK_CUDA_FORMS)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "%s is '%s', but takes a list of gemv, mma and wgmma", variable, names);
        usable[form] = on;
        name += length;
    }
    return MOEKIT_OK;
}

moekit_status mk_cuda_start(moekit_device *device, moekit_error *error) {
    bool *usable = device->cuda.usable;
    if (device->properties.capability < 80) return MOEKIT_OK;
    usable[MK_CUDA_GEMV] = usable[MK_CUDA_MMA] = true;
    /* wgmma must be asked for, since it has never run on a real card. */
    MK_TRY(switch_forms("MOEKIT_CUDA_ENABLE", true, usable, error));
    MK_TRY(switch_forms("MOEKIT_CUDA_DISABLE", false, usable, error));
    usable[MK_CUDA_WGMMA] &= device->properties.capability == 90;
    if (!usable[MK_CUDA_MMA]) return MOEKIT_OK; /* the portable back end takes every layer */

    /* The caller's limit and counters are for the caller's work. */
    int64_t memory_limit = device->memory_limit;
    device->memory_limit = INT64_MAX;
    MK_TRY(check_forms(device, error));
    device->memory_limit = memory_limit;
    device->launches = device->allocations = device->uploads = device->downloads = 0;
    device->gemv_tokens = device->gemm_tokens = 0;
    device->mma_gemv_tokens = device->mma_gemm_tokens = device->wgmma_tokens = 0;
    return MOEKIT_OK;
}
