#ifndef MK_RESIDUAL_RESIDUAL_H
#define MK_RESIDUAL_RESIDUAL_H

#include "layer/offload.h"
#include "matmul/matmul.h"
#include "residual/description.h"

struct moekit_residual {
    struct mk_settings settings;
    moekit_residual_info info;
    moekit_residual_spec spec; /* only its numbers are valid, not its pointers */
    const struct mk_residual_rule *rule;
    struct mk_store store;             /* by enum mk_residual_part */
    float *vectors[MK_RESIDUAL_PARTS]; /* likewise */
    struct mk_owner owner;
    struct mk_device_residual *offloaded; /* if it has a device, which then holds the matrices */
};

/* The arguments of moekit_residual_read(), for a chunk of tokens. */
struct mk_residual_read {
    const moekit_residual *residual;
    moekit_workspace *workspace;
    int threads;
    const float *streams, *carried;
    int64_t tokens;
    float *x, *gates;
};

struct mk_residual_rule {
    moekit_status (*read)(const struct mk_residual_read *read, moekit_error *error);
    void (*write_token)(const moekit_residual_info *info, const float *y, const float *gates,
                        float *streams);
};

extern const struct mk_residual_rule mk_gated_rule, mk_sinkhorn_rule;

/* The gated residual as separate steps over whole arrays. Reference precision uses it. In the other
 * precisions it gives the same bits as mk_gated_rule. */
extern const struct mk_residual_rule mk_gated_stepwise_rule;

moekit_status mk_check_carried(const moekit_residual *residual, const void *carried,
                               moekit_error *error);

void mk_norm_streams(const moekit_residual *residual, const float *streams, const float *weight,
                     float *normed);

static inline int64_t mk_streams_size(const moekit_residual *residual) {
    return residual->info.streams * residual->info.hidden;
}

/* Returns the floats per token that moekit_residual_read() takes as `carried`. */
static inline int64_t mk_carried_size(const moekit_residual *residual) {
    bool gated = residual->info.kind == MOEKIT_RESIDUAL_GATED;
    return gated ? mk_streams_size(residual) : residual->info.streams;
}

#endif
