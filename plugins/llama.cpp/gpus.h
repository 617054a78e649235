/* The host's GPUs. */
#ifndef GPUS_H
#define GPUS_H

#include "host.h"

/* Looks for them. Devices can be added at any time, so this is done as each model begins to load.
 */
void gpus_survey(void);

/* The one that borrows batches, or NULL. */
ggml_backend_dev_t first_gpu(void);

static inline bool has_gpu(void) { return first_gpu() != NULL; }

/* The first GPU's type of pinned host memory, or NULL. */
ggml_backend_buffer_type_t gpu_pinned_type(void);

/* The type of memory for the plug-in's activations. */
ggml_backend_buffer_type_t activations_type(void);

/* Whether a GPU would take this node from the CPU, by its own rule. */
bool gpu_would_borrow(const struct ggml_tensor *node);

#endif
