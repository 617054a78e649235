#ifndef MK_FAMILY_MODEL_H
#define MK_FAMILY_MODEL_H

#include "layer/description.h"
#include "options/packed_search.h"

/* Gives a completed description. The caller frees its experts, unless this fails. */
moekit_status mk_model_describe(const moekit_model *model, int64_t index,
                                struct mk_description *description, moekit_error *error);

const struct mk_model_home *mk_model_home(const moekit_model *model);

/* Fails if a file of the model has been written to since it was opened. */
moekit_status mk_model_check_unchanged(const moekit_model *model, moekit_error *error);

/* Changes a completed description, and says whether a layer is to be made of it. */
typedef bool mk_edit(struct mk_description *description);

/* moekit_model_layer() with an edit, which may be NULL. If the edit returns false, `*layer` is
 * NULL. An edited layer takes a packed file's quantisation, but packs its experts itself. */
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
