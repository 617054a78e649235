#include "mlp/config.h"

#include "base/numbers.h"
#include "family/keys.h"
#include <stdio.h>
#include <stdlib.h>

/* The version changes only when an older reader would silently misread the model. */
static void read_identity(struct mk_keys keys) {
    const char *type = mk_key_string(keys, "model_type");
    if (!type) mk_refuse(keys.scope, MOEKIT_ERR_FORMAT, "key 'model_type' is missing");
    else if (strcmp(type, MK_MLP_MODEL_TYPE) != 0)
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "not an MLP model: its model_type is '%.100s', not '" MK_MLP_MODEL_TYPE "'",
                  type);
    int64_t version = mk_key_integer(keys, "format_version", 1, 1, INT32_MAX);
    if (version > MOEKIT_MLP_FORMAT_VERSION)
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "format_version %" PRId64
                  " is newer than version %d, the last that moekit " MK_VERSION " reads",
                  version, MOEKIT_MLP_FORMAT_VERSION);
}

static void read_spec(struct mk_keys keys, moekit_mlp_spec *spec) {
    *spec = moekit_default_mlp_spec();
    spec->input = mk_key_size(keys, "input_size", MOEKIT_MAX_DIMENSION);
    spec->hidden = mk_key_size(keys, "hidden_size", MOEKIT_MAX_DIMENSION);
    spec->output = mk_key_size(keys, "output_size", MOEKIT_MAX_DIMENSION);
    spec->hidden_layers =
        mk_key_integer(keys, "hidden_layers", MK_NO_FALLBACK, 0, MOEKIT_MLP_MAX_LAYERS);
    spec->experts = mk_key_size(keys, "num_experts", MOEKIT_MAX_EXPERTS);
    spec->top_k = mk_key_integer(keys, "num_experts_per_tok", MK_NO_FALLBACK, 1,
                                 mk_min(spec->experts, MOEKIT_MAX_TOP_K));
    spec->renormalize = mk_key_flag(keys, "norm_topk_prob", false);
    spec->epsilon = mk_key_positive(keys, "layer_norm_eps", 0);
    mk_key_choice(keys, "hidden_act", MK_CHOICES("gelu"));
}

moekit_status mk_mlp_config_read(json_object *config, moekit_mlp_spec *spec, moekit_error *error) {
    struct mk_scope scope = {.error = error};
    struct mk_keys keys = {&scope, config, .prefix = ""};
    read_identity(keys);
    read_spec(keys, spec);
    MK_TRY(scope.status);
    return mk_mlp_spec_complete(spec, error);
}

/* Writes a float with few digits, if those read back as the same float. */
static json_object *new_float(float value) {
    char text[32];
    snprintf(text, sizeof text, "%g", value);
    char *format = strtof(text, NULL) == value ? "%g" : "%.9g";
    json_object *number = json_object_new_double(value);
    if (number) json_object_set_serializer(number, json_object_double_to_json_string, format, NULL);
    return number;
}

moekit_status mk_mlp_config_make(const moekit_mlp_spec *spec, json_object **config,
                                 moekit_error *error) {
    const struct {
        const char *key;
        int64_t value;
    } integers[] = {
        {"format_version", MOEKIT_MLP_FORMAT_VERSION},
        {"input_size", spec->input},
        {"hidden_size", spec->hidden},
        {"output_size", spec->output},
        {"hidden_layers", spec->hidden_layers},
        {"num_experts", spec->experts},
        {"num_experts_per_tok", spec->top_k},
    };
    json_object *object = *config = json_object_new_object();
    if (!object) return mk_fail_memory(error, "a config");
    MK_TRY(mk_json_set(object, "model_type", json_object_new_string(MK_MLP_MODEL_TYPE), error));
    for (int64_t i = 0; i < MK_COUNT(integers); i++)
        MK_TRY(
            mk_json_set(object, integers[i].key, json_object_new_int64(integers[i].value), error));
    MK_TRY(
        mk_json_set(object, "norm_topk_prob", json_object_new_boolean(spec->renormalize), error));
    return mk_json_set(object, "layer_norm_eps", new_float(spec->epsilon), error);
}
