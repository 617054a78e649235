#ifndef MK_FAMILY_MODEL_H
#define MK_FAMILY_MODEL_H

#include "layer/description.h"
#include <moekit/model.h>

/* Changes a completed description, and says whether a layer is to be made of it. */
typedef bool mk_edit(struct mk_description *description);

/* moekit_model_layer() with an edit, which may be NULL. If the edit returns false, `*layer` is
 * NULL. */
moekit_status mk_model_layer_edited(moekit_model *model, int64_t index,
                                    const moekit_options *options, mk_edit *edit,
                                    moekit_layer **layer, moekit_error *error);

/* Changes a completed description, or refuses it. */
typedef moekit_status mk_adapt(void *context, struct mk_description *description,
                               moekit_error *error);

moekit_status mk_model_layer_adapted(moekit_model *model, int64_t index,
                                     const moekit_options *options, mk_adapt *adapt, void *context,
                                     moekit_layer **layer, moekit_error *error);

/* moekit_model_layer() for a shard. */
moekit_status mk_model_shard(moekit_model *model, int64_t index, struct mk_shard shard,
                             const moekit_options *options, moekit_layer **layer,
                             moekit_error *error);

#endif
