#ifndef MK_LAYER_MAPPINGS_H
#define MK_LAYER_MAPPINGS_H

#include "layer/description.h"

/* Points the parts of the experts that lie in a caller's mappings at the mapped files. `owner`
 * keeps those open; release it whether this succeeds or not. */
moekit_status mk_follow_mappings(struct mk_description *description, const moekit_mapping *mappings,
                                 int64_t count, struct mk_owner *owner, moekit_error *error);

#endif
