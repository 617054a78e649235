/* What a config.json says about a layer's routing and activation. */
#ifndef MK_FAMILY_HF_RULES_H
#define MK_FAMILY_HF_RULES_H

#include "family/keys.h"

/* Returns the name of the key that counts the routed experts. */
struct mk_name mk_hf_experts_key(struct mk_keys keys);

/* Returns how many shared experts there are. */
int64_t mk_hf_count_shared(struct mk_keys keys, int64_t most);

/* Says whether the layer has the correction bias that its family may have. */
bool mk_hf_uses_correction_bias(struct mk_keys keys);

void mk_hf_read_routing(struct mk_keys keys, struct mk_description *description);

/* Sets the activation's constants, and both limits. */
void mk_hf_read_activation(struct mk_keys keys, struct mk_description *description);

#endif
