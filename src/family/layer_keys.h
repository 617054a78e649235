/* transformers' per_layer_config, which overrides any key of a config for single layers. */
#ifndef MK_FAMILY_LAYER_KEYS_H
#define MK_FAMILY_LAYER_KEYS_H

#include "family/keys.h"

/* Fills in catalog->layer_keys, which mk_key() then looks at first. */
void mk_read_layer_keys(struct mk_scope *scope, struct mk_catalog *catalog);

/* Refuses the layer's overrides that mk_key() alone does not apply. */
void mk_check_layer_keys(struct mk_scope *scope);

#endif
