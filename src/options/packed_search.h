/* Which packed file a layer's options lead to: the one that they name, or one beside the model. */
#ifndef MK_OPTIONS_PACKED_SEARCH_H
#define MK_OPTIONS_PACKED_SEARCH_H

#include "store/packed_file.h"

/* Where a model lies, and the name by which its packed files know it. */
struct mk_model_home {
    char folder[MK_PATH_MAX]; /* absolute; empty if there is none */
    char source[MK_SOURCE_NAME_BYTES];
};

/* `weights` is the path of any of the model's files of weights. */
void mk_model_home_of(const char *weights, struct mk_model_home *home);

/* Whether a packed file at this path would be found. */
bool mk_is_beside(const struct mk_model_home *home, const char *path);

/* Fills `info`. `home` may be NULL. */
moekit_status mk_find_packed(const struct mk_model_home *home, const moekit_options *options,
                             moekit_packed_info *info, moekit_error *error);

/* Makes the options ask for what a packed file holds, or refuses options that contradict it. */
moekit_status mk_follow_packed(moekit_options *options, const char *path, moekit_quantize quantize,
                               moekit_codebooks codebooks, moekit_error *error);

/* moekit_find_packed() for a known home. */
moekit_status mk_report_packed(const struct mk_model_home *home, const moekit_options *options,
                               moekit_packed_info *info, moekit_error *error);

#endif
