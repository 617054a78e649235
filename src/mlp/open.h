#ifndef MK_MLP_OPEN_H
#define MK_MLP_OPEN_H

#include "mlp/layout.h"

/* Whether the config.json that goes with a checkpoint's path names an MLP model. */
bool mk_mlp_is_at(const char *path);

/* Checks a saved model from its headers alone. `bytes` gets the stored size of its tensors. */
moekit_status mk_mlp_survey(const char *path, moekit_mlp_spec *spec, int64_t *bytes,
                            moekit_error *error);

#endif
