/* A peft adapter that lies beside a checkpoint's weights. transformers applies it on loading, and
 * nothing records whether the weights already include it, so what it touches cannot be run. */
#ifndef MK_CHECKPOINT_ADAPTER_H
#define MK_CHECKPOINT_ADAPTER_H

#include "checkpoint/checkpoint.h"

#define MK_ADAPTER_CONFIG "adapter_config.json"
#define MK_ADAPTER_WEIGHTS "adapter_model.safetensors"

/* Sets checkpoint->adapter if the folder, which ends in a slash, has one. */
moekit_status mk_adapter_open(struct mk_checkpoint *checkpoint, const char *folder,
                              moekit_error *error);

/* Returns the adapter's tensor or key that may change a module of this layer, or NULL if none does.
 * `modules` lists how such a module's name starts within the layer, and ends with NULL. */
const char *mk_adapter_touches(const struct mk_checkpoint *adapter, int64_t layer,
                               const char *const *modules);

#endif
