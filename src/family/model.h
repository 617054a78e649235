#ifndef MK_FAMILY_MODEL_H
#define MK_FAMILY_MODEL_H

#include "layer/description.h"
#include <moekit/model.h>

/* Changes a completed description, and says whether a layer is to be made of it. */
typedef bool mk_edit(struct mk_description *description);

/* moekit_model_layer() with an edit, which may be NULL. If that declines, `*layer` is NULL. */
moekit_status mk_model_layer_edited(moekit_model *model, int64_t index,
                                    const moekit_options *options, mk_edit *edit,
                                    moekit_layer **layer, moekit_error *error);

#endif
