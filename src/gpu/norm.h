/* A layer's norms on its device. */
#ifndef MK_GPU_NORM_H
#define MK_GPU_NORM_H

#include "gpu/backend.h"

/* Dense rows, as wide as the norm. */
struct mk_norm_input {
    int64_t rows;
    moekit_device_array v;
    enum mk_gpu_type type;
    moekit_device_array addend; /* f32, added first; may be absent */
    moekit_device_array ids;    /* each row's expert, for an output norm; absent otherwise */
};

/* Writes f32 rows, padded with zeros to `columns`. `out` may be v if it has v's type and width. */
moekit_status mk_device_norm(const struct mk_device_pass *pass, enum mk_norm_place place,
                             struct mk_norm_input input, int64_t columns, moekit_device_array out,
                             moekit_error *error);

#endif
