/* ggml's operations. Their numbers change from one version to the next, so the plug-in has numbers
 * of its own, and translates through the host's names. */
#ifndef OPERATIONS_H
#define OPERATIONS_H

#include "host.h"

/* clang-format off */
#define OPERATIONS(X)                                                                              \
    X(NONE) X(ADD) X(ADD_ID) X(ARGSORT) X(CLAMP) X(CONT) X(DIV) X(GET_ROWS) X(GLU) X(LOG) X(MUL)   \
    X(MUL_MAT) X(MUL_MAT_ID) X(PERMUTE) X(POOL_1D) X(REPEAT) X(RESHAPE) X(RMS_NORM) X(SCALE)       \
    X(SQR) X(TRANSPOSE) X(UNARY) X(VIEW)

#define UNARY_OPERATIONS(X) X(EXP) X(GELU) X(RELU) X(SIGMOID) X(SILU) X(TANH)
/* clang-format on */

#define AS_OP(name) OP_##name,
#define AS_UNARY(name) UNARY_##name,
enum op { OPERATIONS(AS_OP) OP_OTHER };
enum unary { UNARY_OPERATIONS(AS_UNARY) UNARY_OTHER };

enum op op_of(const struct ggml_tensor *node);

bool is_unary(const struct ggml_tensor *node, enum unary unary);

#endif
