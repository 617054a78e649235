#ifndef MK_FAMILY_RESIDUAL_H
#define MK_FAMILY_RESIDUAL_H

#include "family/catalog.h"
#include "residual/description.h"

/* Describes the residual streams around a layer with this hidden size. Refuses a family that has
 * none. */
moekit_status mk_describe_residual(const struct mk_catalog *catalog, int64_t layer, int64_t hidden,
                                   struct mk_residual_description *description,
                                   moekit_error *error);

#endif
