/* A saved MLP model is a folder with two files. Its config.json has these keys:
 *
 *     model_type            "moekit_mlp"
 *     format_version        1, also if absent; a later one is refused
 *     input_size            D
 *     hidden_size           H
 *     output_size           O
 *     hidden_layers         L
 *     num_experts           E
 *     num_experts_per_tok   top_k
 *     norm_topk_prob        whether to renormalise; false if absent
 *     layer_norm_eps        1e-5 if absent
 *
 * Other keys are ignored, except that a `hidden_act` must be "gelu". Its model.safetensors has a
 * `.weight` of this shape, and a `.bias`, for each of these names:
 *
 *     router                 [E, D]
 *     experts.J.linear.0     [H, D]
 *     experts.J.linear.I     [H, H] for I from 1 to L, and [O, H] for I = L + 1
 *     experts.J.norm.I       [H] for I from 0 to L
 *
 * moekit writes F32, and also reads F16, BF16 and F64. A tensor that is missing, left over or of
 * another shape is an error. */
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
