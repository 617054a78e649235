#include "gpu/cuda/tiling.h"

#include "base/numbers.h"

const char *const mk_cuda_form_names[MK_CUDA_FORMS] = {"gemv", "mma", "wgmma"};

enum { GEMV_TOKENS = 4, ANY_LOAD = INT32_MAX };

static const struct mk_cuda_tiling gemv = {MK_CUDA_GEMV, .gate_up_warps = 4, .down_parts = 2,
                                           .prefetch_percent = 25};

/* A call takes the first usable row whose load it does not exceed. The load is the mean number of
 * an expert's requests. bench/gpu_tilings.c measures the candidates.
 *
 * The entries are estimates, since nobody has run that on a card yet. */
static const struct {
    int64_t load;
    struct mk_cuda_tiling tiling;
} table[] = {
    {4, {MK_CUDA_MMA, .tile_tokens = 16, .stages = 3}},
    {16, {MK_CUDA_MMA, .tile_tokens = 32, .stages = 3}},
    {48, {MK_CUDA_WGMMA, .tile_tokens = 64, .stages = 12}},
    {ANY_LOAD, {MK_CUDA_WGMMA, .tile_tokens = 144, .stages = 12}},
    {48, {MK_CUDA_MMA, .tile_tokens = 64, .stages = 3}},
    {ANY_LOAD, {MK_CUDA_MMA, .tile_tokens = 96, .stages = 3}},
};

struct mk_cuda_gemm_shape mk_cuda_shape_of(const struct mk_cuda_tiling *tiling,
                                           const struct mk_gpu_properties *properties,
                                           const struct mk_cuda_matrix *matrix) {
    bool wgmma = tiling->form == MK_CUDA_WGMMA;
    bool small = !wgmma && tiling->tile_tokens <= MK_CUDA_SMALL_TILE;
    int first = wgmma   ? mk_kernel_wgmma_bf16
                : small ? mk_kernel_mma_small_bf16
                        : mk_kernel_mma_large_bf16;
    struct mk_cuda_gemm_shape shape = {first + matrix->layout, .row_tiles = small ? 1 : 2};
    shape.threads = 128 * (shape.row_tiles + wgmma);

    /* wgmma's swizzle repeats every 1024 bytes, and each stage must begin where it does. */
    int columns = matrix->layout == mk_cuda_layout_bf16 ? MK_CUDA_K_BLOCK / 2 : MK_CUDA_K_BLOCK;
    int bytes =
        tiling->tile_tokens * columns * 2 + shape.row_tiles * MK_CUDA_PANELS * matrix->record_bytes;
    int control = wgmma ? MK_CUDA_WGMMA_CONTROL_BYTES : 0;
    shape.stage_bytes = (int)mk_round_up(bytes, wgmma ? 1024 : 128);
    shape.stages =
        (int)mk_min(tiling->stages, (properties->shared_bytes - control) / shape.stage_bytes);
    shape.shared_bytes = shape.stages * shape.stage_bytes + control;
    return shape;
}

/* Even the widest layout has room for two stages of a small tile. */
static struct mk_cuda_tiling fit(struct mk_cuda_tiling tiling,
                                 const struct mk_gpu_properties *properties,
                                 const struct mk_cuda_experts *weights) {
    while (tiling.form != MK_CUDA_GEMV &&
           (mk_cuda_shape_of(&tiling, properties, &weights->up).stages < 2 ||
            mk_cuda_shape_of(&tiling, properties, &weights->down).stages < 2))
        tiling.tile_tokens -= 16;
    return tiling;
}

struct mk_cuda_tiling mk_cuda_choose_tiling(const struct mk_cuda_choices *choices,
                                            const struct mk_gpu_properties *properties,
                                            const struct mk_cuda_experts *weights,
                                            int64_t gemv_tokens, int64_t requests,
                                            int64_t experts) {
    const struct mk_cuda_tiling *forced = choices->forced;
    if (forced && (forced->form != MK_CUDA_GEMV || gemv_tokens))
        return fit(*forced, properties, weights);
    if (choices->usable[MK_CUDA_GEMV] && gemv_tokens && gemv_tokens <= GEMV_TOKENS) return gemv;
    int row = 0;
    while (requests > table[row].load * experts || !choices->usable[table[row].tiling.form]) row++;
    return fit(table[row].tiling, properties, weights);
}
