#ifndef MK_CLI_MODEL_H
#define MK_CLI_MODEL_H

#include <moekit/model.h>

/* moekit_model_open(), which also shows the model's notice. */
moekit_status open_model(const char *path, moekit_model **model, moekit_error *error);

#endif
