/* How many layers a config.json has, and which of them are MoE layers. */
#ifndef MK_FAMILY_HF_LAYERS_H
#define MK_FAMILY_HF_LAYERS_H

#include "family/keys.h"

int64_t mk_hf_count_layers(struct mk_scope *scope);

bool mk_hf_is_moe(struct mk_scope *scope);

/* Says whether token ids pick this layer's experts. */
bool mk_hf_is_hash_layer(struct mk_scope *scope);

#endif
