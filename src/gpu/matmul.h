/* Launches that layers and residuals share: rows of activations, and matmuls with them. */
#ifndef MK_GPU_MATMUL_H
#define MK_GPU_MATMUL_H

#include "gpu/device.h"

/* Up to here a matrix is read anew for each token, mostly from the device's cache. */
enum { MK_PORTABLE_GEMV_TOKENS = 8 };

/* Padded to whole K-blocks. `narrow` is absent for MK_GPU_NO_NARROW. */
struct mk_device_rows {
    int32_t columns, kblocks;
    enum mk_gpu_narrow form;
    moekit_device_array floats, narrow;
};

struct mk_device_rows mk_cut_rows(struct mk_cutter *cutter, int64_t rows, int64_t columns,
                                  enum mk_gpu_narrow form, bool floats);

/* Fills `rows` from dense x. `starts` may be absent. */
moekit_status mk_prepare_rows(struct mk_stream on, moekit_device_array x, enum mk_gpu_type x_type,
                              int64_t tokens, const struct mk_device_rows *rows,
                              moekit_device_array starts, moekit_error *error);

/* One matrix of a buffer, and where its matmul goes: [tokens, columns], with zeros past its rows.
 */
struct mk_target {
    int64_t matrix, columns;
    enum mk_gpu_epilogue epilogue;
    float divisor;
    moekit_device_array out; /* absent for no matmul */
};

/* In f32, as one launch. `factors` is NULL but for MK_GPU_SIGMOID_TIMES. */
moekit_status mk_plain_matmul(struct mk_stream on, moekit_device_array weights,
                              const struct mk_device_rows *input, int64_t tokens,
                              struct mk_target first, struct mk_target second,
                              const struct mk_device_rows *factors, moekit_error *error);

#endif
