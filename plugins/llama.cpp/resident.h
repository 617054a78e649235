/* The two lossy rules that favour experts in memory, applied to the host's own routing. They are
 * those of moekit/resident.h, which needs the router's rule. Here only its results are known. */
#ifndef RESIDENT_H
#define RESIDENT_H

#include "weights.h"

/* Whether a node ranks a token's experts, and the bonus is to change that ranking. */
bool takes_bonus(const struct ggml_tensor *node);

/* The number of the block whose experts such a node ranks. */
int64_t ranked_block(const struct ggml_tensor *ranking);

/* Changes a ranking that has been computed. The host then finds the weights from it as usual. */
moekit_status apply_bonus(const struct block *block, struct ggml_tensor *ranking,
                          moekit_error *error);

/* Drops the weak picks that would have to be read. Both arrays are [tokens, top_k]. */
moekit_status apply_skipping(const struct block *block, int32_t *ids, float *weights,
                             int64_t tokens, int64_t top_k, moekit_error *error);

#endif
