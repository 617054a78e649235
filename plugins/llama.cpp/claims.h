/* Which nodes the plug-in asks the scheduler for. Each stray one would cost a split of the graph.
 */
#ifndef CLAIMS_H
#define CLAIMS_H

#include <ggml.h>

/* Whether a node multiplies by a dense matrix that the plug-in holds. */
bool is_dense_product(const struct ggml_tensor *node);

bool claims(const struct ggml_tensor *node);

#endif
