/* A catalog is a checkpoint whose family is known. It says which layers there are, and where their
 * keys and tensors are. */
#ifndef MK_FAMILY_CATALOG_H
#define MK_FAMILY_CATALOG_H

#include "checkpoint/checkpoint.h"
#include "family/quantization.h"
#include "layer/description.h"

/* A checkpoint of this type has no MoE layers. src/mlp reads it. */
#define MK_MLP_MODEL_TYPE "moekit_mlp"

struct mk_family;
struct mk_scope;
struct mk_stack;

/* It does not change once it is open. */
struct mk_catalog {
    struct mk_checkpoint checkpoint;
    bool host_applies_adapter; /* see moekit_model_leave_adapter_to_host() */
    const struct mk_dialect *dialect;
    const struct mk_family *family;
    char family_name[32];                     /* its model type or architecture */
    json_object *keys;                        /* of the language model */
    char key_prefix[40];                      /* such as "qwen3moe." */
    char layer_prefix[MK_MAX_NAME_BYTES + 1]; /* such as "model.layers." */
    int64_t layer_count;
    struct mk_quantization quantization;
    json_object *layer_keys[MK_MAX_LAYERS]; /* those that override `keys`, or NULL */
    bool is_moe[MK_MAX_LAYERS];

    /* Linked lists of each layer's tensors. A link is an index into the table plus 1, or 0 at the
     * end. */
    int32_t first_in_layer[MK_MAX_LAYERS];
    int32_t *next_in_layer;
};

/* A dialect is one container's way of naming keys and tensors: GGUF's, or Hugging Face's. */
struct mk_dialect {
    const char *container;
    /* fills in the catalog up to `is_moe` */
    void (*identify)(struct mk_scope *scope, struct mk_catalog *catalog);
    bool (*is_moe)(struct mk_scope *scope);
    void (*describe)(struct mk_scope *scope, struct mk_description *description);
    void (*read_matrix)(struct mk_scope *scope, struct mk_stack *stack);
};

extern const struct mk_dialect mk_gguf_dialect;
extern const struct mk_dialect mk_hf_dialect;

/* Fills a zeroed catalog. Close it whether this succeeds or not. */
moekit_status mk_catalog_open(struct mk_catalog *catalog, const char *path, moekit_error *error);

/* Describes an MoE layer. The caller frees description->experts, unless this fails. */
moekit_status mk_catalog_describe(const struct mk_catalog *catalog, int64_t layer,
                                  struct mk_description *description, moekit_error *error);

void mk_catalog_close(struct mk_catalog *catalog);

#endif
