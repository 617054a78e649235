/* Checkpoints: GGUF and safetensors, in one file or in several. */
#ifndef MOEKIT_MODEL_H
#define MOEKIT_MODEL_H

#include <moekit/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A row of the library's table of model families. Its texts are constants.
 *
 * A multimodal model that has no row opens as the family of its language model's config. */
typedef struct moekit_family_info {
    size_t size;
    const char *name; /* such as "Gemma 4" */
    /* Its names in config.json and in GGUF, with spaces between them. Either may be empty. A model
     * type also stands for itself with "_text" at the end. */
    const char *model_types, *architectures;
    const char *refusal; /* NULL, or why moekit cannot run it; then what follows means nothing */
    moekit_score score;  /* unless a checkpoint's keys choose another */
    moekit_activation activation;
    bool gated;
} moekit_family_info;

static inline moekit_family_info moekit_default_family_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_family_info);
}

/* Counts the refused families too. A family's index may change from one release to the next. */
MOEKIT_API int64_t moekit_family_count(void);

MOEKIT_API moekit_status moekit_family_describe(int64_t index, moekit_family_info *info,
                                                moekit_error *error);

/* Any number of threads may use one model at once. */
typedef struct moekit_model moekit_model;

/* Reads headers only. `path` is a GGUF file (any part of a split one), a checkpoint folder, or a
 * safetensors or index file in one. */
MOEKIT_API moekit_status moekit_model_open(const char *path, moekit_model **model,
                                           moekit_error *error);

/* Layers that came from the model stay usable. Its files close when the last of them is freed. */
MOEKIT_API void moekit_model_close(moekit_model *model);

/* "gguf" or "safetensors". */
MOEKIT_API const char *moekit_model_container(const moekit_model *model);

/* The GGUF architecture or the config's model type. */
MOEKIT_API const char *moekit_model_family(const moekit_model *model);

/* A sentence for the user if the folder offered a choice of weights, which says what was read.
 * Otherwise NULL. */
MOEKIT_API const char *moekit_model_notice(const moekit_model *model);

/* For a host that itself reads an adapter that lies beside the weights. No layer is then refused
 * because of it, so the host must refuse one that changes what moekit computes. Call it before the
 * first layer is made. */
MOEKIT_API void moekit_model_leave_adapter_to_host(moekit_model *model);

/* Counts dense layers too. */
MOEKIT_API int64_t moekit_model_layer_count(const moekit_model *model);

MOEKIT_API bool moekit_model_is_moe_layer(const moekit_model *model, int64_t index);

/* Reads no matrix: only the headers, and the few scale factors that some families store.
 * Codebook types are counted as expanded. */
MOEKIT_API moekit_status moekit_model_describe_layer(const moekit_model *model, int64_t index,
                                                     moekit_layer_info *info, moekit_error *error);

/* Reads the router now and each expert on its first use. `options` may be NULL.
 * Free the layer with moekit_layer_free(). */
MOEKIT_API moekit_status moekit_model_layer(moekit_model *model, int64_t index,
                                            const moekit_options *options, moekit_layer **layer,
                                            moekit_error *error);

/* The same for a host that has the model's own code, and wants only its routed experts: call
 * moekit_experts() with MOEKIT_ROUTED_EXPERTS. They have their matrices and their activation. The
 * host applies all else: norms, latent projections, weights on the input, identity and fixed
 * experts, and scales that the model keeps outside the experts' matrices. Only JetMoE's output bias
 * stays, as a bias of each down matrix. The layer has a router only if that reads the experts' own
 * input and chooses among them alone. */
MOEKIT_API moekit_status moekit_model_bare_layer(moekit_model *model, int64_t index,
                                                 const moekit_options *options,
                                                 moekit_layer **layer, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
