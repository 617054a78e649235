/* The parts around the experts that few families have: latent projections, norms, and numbers that
 * scale the output. They are read in the same way from GGUF and from safetensors. */
#ifndef MK_FAMILY_OPTIONAL_PARTS_H
#define MK_FAMILY_OPTIONAL_PARTS_H

#include "family/block.h"

struct mk_optional_parts {
    const char *block;
    struct mk_optional_names names;
    int64_t hidden;
    const char *latent_key; /* NULL if the family has no latent experts */
    float epsilon, output_epsilon, gain_offset;
};

/* Reads the latent projections and the norms, and returns the width that the routed experts work
 * in. The routing must be set. */
int64_t mk_read_optional_parts(struct mk_scope *scope, const struct mk_optional_parts *parts,
                               struct mk_description *description);

/* The calls below fold a part of the family's formula into the down matrices, which must have been
 * read. */

void mk_blend_with_shared(struct mk_scope *scope, enum mk_shared_blend blend,
                          struct mk_description *description);

/* `scales` has a number for each routed expert. */
void mk_scale_experts(struct mk_scope *scope, const struct mk_tensor *scales,
                      struct mk_description *description);

/* For routing weights whose sum is 1: each expert then adds the whole bias. */
void mk_add_output_bias(struct mk_scope *scope, const struct mk_tensor *bias,
                        struct mk_description *description);

#endif
