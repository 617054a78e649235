#ifndef MK_LAYER_MAPPINGS_H
#define MK_LAYER_MAPPINGS_H

#include "layer/description.h"

/* Redirects those parts of the experts that lie in a caller's mappings to the mapped files. `owner`
 * keeps the files open. Release it whether this succeeds or not. */
moekit_status mk_follow_mappings(struct mk_description *description, const moekit_mapping *mappings,
                                 int64_t count, struct mk_owner *owner, moekit_error *error);

#endif
