#include "model.h"

#include "base/error.h"
#include <stdio.h>

moekit_status open_model(const char *path, moekit_model **model, moekit_error *error) {
    MK_TRY(moekit_model_open(path, model, error));
    const char *notice = moekit_model_notice(*model);
    if (notice) fprintf(stderr, "moekit: %s\n", notice);
    return MOEKIT_OK;
}
