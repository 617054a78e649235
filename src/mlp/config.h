/* The config.json of a saved model. */
#ifndef MK_MLP_CONFIG_H
#define MK_MLP_CONFIG_H

#include "checkpoint/json.h"
#include "mlp/layout.h"

/* Gives a completed spec. */
moekit_status mk_mlp_config_read(json_object *config, moekit_mlp_spec *spec, moekit_error *error);

/* Release `config` with json_object_put(), after a failure too. */
moekit_status mk_mlp_config_make(const moekit_mlp_spec *spec, json_object **config,
                                 moekit_error *error);

#endif
