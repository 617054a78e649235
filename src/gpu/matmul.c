#include "gpu/matmul.h"

struct mk_device_rows mk_cut_rows(struct mk_cutter *cutter, int64_t rows, int64_t columns,
                                  enum mk_gpu_narrow form, bool floats) {
    static const int64_t kblock_bytes[] = {[MK_GPU_INT8] = sizeof(struct mk_gpu_int8_kblock),
                                           [MK_GPU_BF16] = MK_KBLOCK * sizeof(uint16_t)};
    struct mk_device_rows cut = {(int32_t)columns, (int32_t)mk_ceil_div(columns, MK_KBLOCK),
                                 .form = form};
    cut.floats = mk_cut(cutter, floats * rows * cut.kblocks * MK_KBLOCK * (int64_t)sizeof(float));
    cut.narrow = mk_cut(cutter, rows * cut.kblocks * kblock_bytes[form]);
    return cut;
}

moekit_status mk_prepare_rows(struct mk_stream on, moekit_device_array x, enum mk_gpu_type x_type,
                              int64_t tokens, const struct mk_device_rows *rows,
                              moekit_device_array starts, moekit_error *error) {
    struct mk_gpu_prepare a = {rows->columns, rows->kblocks, rows->form, x_type};
    return MK_LAUNCH(on, mk_kernel_prepare_rows, tokens, a, error, x, rows->floats, rows->narrow,
                     starts);
}

static struct mk_gpu_target target_for(struct mk_target target, int64_t block_rows,
                                       const struct mk_device_rows *factors) {
    return (struct mk_gpu_target){
        .matrix = (int32_t)target.matrix,
        .row_blocks = target.out.memory ? (int32_t)mk_ceil_div(target.columns, block_rows) : 0,
        .columns = (int32_t)target.columns,
        .factor_columns = factors ? factors->kblocks * MK_KBLOCK : 0,
        .epilogue = target.epilogue,
        .divisor = target.divisor,
    };
}

moekit_status mk_plain_matmul(struct mk_stream on, moekit_device_array weights,
                              const struct mk_device_rows *input, int64_t tokens,
                              struct mk_target first, struct mk_target second,
                              const struct mk_device_rows *factors, moekit_error *error) {
    /* These matrices stay in the device's cache, and so few tokens would make only a few tiles. */
    enum { GEMV_TOKENS = 2 * MK_GPU_TILE_TOKENS };
    bool few = tokens <= GEMV_TOKENS;
    int64_t block_rows = few ? MK_PANEL : MK_GPU_TILE_ROWS;
    struct mk_gpu_matmul a = {.requests.tokens = (int32_t)tokens,
                              .mode = MK_GPU_PLAIN,
                              .parts = MK_GPU_WARPS,
                              .input_kblocks = input->kblocks,
                              .first = target_for(first, block_rows, factors),
                              .second = target_for(second, block_rows, factors)};
    a.row_blocks = a.first.row_blocks + a.second.row_blocks;
    if (!a.row_blocks) return MOEKIT_OK;
    moekit_device_array none = MK_NO_ARRAY;
    moekit_device_array times = factors ? factors->floats : none;
    if (few)
        return MK_LAUNCH(on, mk_kernel_gemv, tokens * a.row_blocks, a, error, weights,
                         input->floats, none, first.out, second.out, times, none, none, none);
    return MK_LAUNCH(on, mk_kernel_gemm_f32, mk_ceil_div(tokens, MK_GPU_TILE_TOKENS) * a.row_blocks,
                     a, error, weights, input->floats, none, first.out, second.out, times, none,
                     none);
}
