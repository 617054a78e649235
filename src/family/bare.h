/* What moekit_model_bare_layer() leaves of a layer. */
#ifndef MK_FAMILY_BARE_H
#define MK_FAMILY_BARE_H

#include "layer/description.h"

/* Takes a completed description, and keeps it so. */
void mk_make_bare(struct mk_description *description);

#endif
