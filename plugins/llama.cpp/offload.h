/* Which batches go to the GPU. The plug-in declines them, so they fall to the CPU back end, and the
 * GPU borrows them from there as it does without the plug-in. */
#ifndef OFFLOAD_H
#define OFFLOAD_H

#include "weights.h"

/* For a MUL_MAT or MUL_MAT_ID on weights in the plug-in's buffer. */
bool is_left_to_host(const struct ggml_tensor *matmul);

/* The first time for a model that needs it, finds the batch from which its GPU is faster. */
void measure_offload(const struct block *block, moekit_workspace *workspace, int threads);

#endif
