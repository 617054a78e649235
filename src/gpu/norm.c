#include "gpu/norm.h"

moekit_status mk_device_norm(const struct mk_device_pass *pass, enum mk_norm_place place,
                             struct mk_norm_input input, int64_t columns, moekit_device_array out,
                             moekit_error *error) {
    const struct mk_norm *norm = &pass->layer->norms[place];
    struct mk_gpu_norm_rows a = {
        .width = (int32_t)norm->width,
        .columns = (int32_t)columns,
        .v_type = input.type,
        .gain_rows = (int32_t)norm->gain_rows,
        .gain_first = norm->gain_first,
        .epsilon = norm->epsilon,
        .gain_offset = norm->gain_offset,
    };
    return MK_LAUNCH(pass->on, mk_kernel_norm_rows, input.rows, a, error, input.v, input.addend,
                     pass->layer->offloaded->weights.tables[MK_FIRST_GAIN + place], input.ids, out);
}
