/* ggml's supports_op for the plug-in. It accepts only the nodes that it will fuse or compute, since
 * any other would split the graph once more. */
#ifndef SUPPORTED_OPS_H
#define SUPPORTED_OPS_H

#include "host.h"

/* Whether a node multiplies by a dense matrix that the plug-in holds. */
bool is_dense_matmul(const struct ggml_tensor *node);

bool supports_node(const struct ggml_tensor *node);

#endif
