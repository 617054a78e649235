/* The names under which a checkpoint really keeps its tensors. Tools that save a model again rename
 * them, and nothing in the config says so. */
#ifndef MK_FAMILY_HF_NAMES_H
#define MK_FAMILY_HF_NAMES_H

#include "family/families.h"

/* Returns what the language model's layers start with, such as "model.layers.". */
struct mk_name mk_find_layer_prefix(const struct mk_tensors *tensors);

/* Returns the names that the scope's layer uses. Where it has none, they are the family's own. */
struct mk_hf_names mk_find_names(const struct mk_scope *scope);

#endif
