/* Opens a saved model. Nothing is allocated for a size in the config until a tensor has confirmed
 * it. */
#include "mlp/open.h"

#include "checkpoint/paths.h"
#include "family/scope.h"
#include "mlp/config.h"
#include "mlp/model.h"
#include <stdlib.h>

bool mk_mlp_is_at(const char *path) {
    struct mk_file_info info;
    if (!mk_path_info(path, &info)) return false;
    int folder_bytes = (int)(mk_base_name(path) - path);
    struct mk_path name = {""};
    if (info.kind == MK_FOLDER) mk_path_format(&name, NULL, "%s/config.json", path);
    else if (mk_has_suffix(path, ".safetensors") || mk_has_suffix(path, ".json"))
        mk_path_format(&name, NULL, "%.*sconfig.json", folder_bytes, path);
    json_object *config;
    if (mk_json_read_config(name.text, &config, NULL) != MOEKIT_OK) return false;
    const char *type = mk_json_string(mk_json_member(config, "model_type"));
    bool is_mlp = type && !strcmp(type, MK_MLP_MODEL_TYPE);
    json_object_put(config);
    return is_mlp;
}

static void close_checkpoint(struct mk_checkpoint *checkpoint) {
    if (checkpoint) mk_checkpoint_close(checkpoint);
    free(checkpoint);
}

/* Holding the descriptor keeps the inode's number from being used again. */
static bool was_replaced(const char *path, int descriptor) {
    struct mk_file_info then;
    struct mk_file_info now;
    return mk_descriptor_info(descriptor, &then) && mk_path_info(path, &now) &&
           !mk_same_id(then.id, now.id);
}

/* A concurrent save may swap the folder between the reads of its two files, in which case this
 * tries again. */
static moekit_status open_checkpoint(const char *path, struct mk_checkpoint **checkpoint,
                                     moekit_error *error) {
    enum { ATTEMPTS = 100 };
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        close_checkpoint(*checkpoint);
        *checkpoint = calloc(1, sizeof **checkpoint);
        if (!*checkpoint) return mk_fail_memory(error, "a model");
        int descriptor = mk_open_for_reading(path);
        moekit_status status = mk_checkpoint_open(*checkpoint, path, error);
        if (descriptor < 0) return status;
        bool replaced = was_replaced(path, descriptor);
        mk_close(descriptor);
        if (!replaced) return status;
    }
    return mk_fail(error, MOEKIT_ERR_IO, "%s: it is replaced faster than it can be read", path);
}

static bool is_double(const struct mk_tensor *tensor) { return !strcmp(tensor->type, "F64"); }

static struct mk_name shape_text(const int64_t *shape, int ndim) {
    if (ndim == 1) return mk_name("the shape [%" PRId64 "]", shape[0]);
    if (ndim == 2) return mk_name("the shape [%" PRId64 ", %" PRId64 "]", shape[0], shape[1]);
    return mk_name("%d dimensions", ndim);
}

static moekit_status check_tensor(const struct mk_tensor *tensor,
                                  const moekit_mlp_parameter *wanted, moekit_error *error) {
    if (!tensor) return mk_fail(error, MOEKIT_ERR_FORMAT, "tensor '%s' is missing", wanted->name);
    int64_t shape[2] = {wanted->rows, wanted->columns};
    int ndim = wanted->columns ? 2 : 1;
    if (tensor->ndim != ndim || memcmp(tensor->shape, shape, ndim * sizeof *shape) != 0)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "tensor '%s' has %s, but the sizes in config.json give it %s", wanted->name,
                       shape_text(tensor->shape, tensor->ndim).text, shape_text(shape, ndim).text);
    if (tensor->format == MOEKIT_F32 || tensor->format == MOEKIT_F16 ||
        tensor->format == MOEKIT_BF16 || is_double(tensor))
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "tensor '%s' has the dtype %s, but an MLP model takes F32, F16, BF16 or F64",
                   wanted->name, tensor->type);
}

static moekit_status check_contents(const struct mk_checkpoint *checkpoint, moekit_mlp_spec *spec,
                                    moekit_error *error) {
    if (checkpoint->container == MK_GGUF)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "not an MLP model: it is a GGUF file");
    moekit_status status = mk_mlp_config_read(checkpoint->keys, spec, error);
    if (status != MOEKIT_OK) mk_add_context(error, "config.json");
    MK_TRY(status);
    const struct mk_tensors *tensors = &checkpoint->tensors;
    for (int64_t i = 0; i < mk_mlp_tensor_count(spec); i++) {
        moekit_mlp_parameter wanted = mk_mlp_tensor(spec, i).parameter;
        MK_TRY(check_tensor(mk_tensors_find(tensors, wanted.name), &wanted, error));
    }
    for (int64_t i = 0; i < tensors->count; i++)
        if (mk_mlp_tensor_index(spec, tensors->items[i].name) < 0)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "unexpected tensor '%s': it has no place in a model with num_experts "
                           "%" PRId64 " and hidden_layers %" PRId64,
                           tensors->items[i].name, spec->experts, spec->hidden_layers);
    return MOEKIT_OK;
}

/* Close the checkpoint whether this succeeds or not. */
static moekit_status open_checked(const char *path, struct mk_checkpoint **checkpoint,
                                  moekit_mlp_spec *spec, moekit_error *error) {
    MK_TRY(open_checkpoint(path, checkpoint, error));
    moekit_status status = check_contents(*checkpoint, spec, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    return status;
}

moekit_status mk_mlp_survey(const char *path, moekit_mlp_spec *spec, int64_t *bytes,
                            moekit_error *error) {
    struct mk_checkpoint *checkpoint = NULL;
    moekit_status status = open_checked(path, &checkpoint, spec, error);
    *bytes = 0;
    for (int64_t i = 0; status == MOEKIT_OK && i < checkpoint->tensors.count; i++)
        *bytes += checkpoint->tensors.items[i].bytes;
    close_checkpoint(checkpoint);
    return status;
}

static moekit_status read_tensor(const struct mk_tensor *tensor, float *values,
                                 moekit_error *error) {
    enum { PIECE = 2048 };
    if (tensor->format == MOEKIT_F32)
        return mk_file_read(tensor->file, tensor->offset, tensor->bytes, values, error);
    union {
        double doubles[PIECE];
        uint16_t halves[PIECE];
    } piece;
    int64_t width = tensor->bytes / tensor->elements;
    for (int64_t first = 0; first < tensor->elements; first += PIECE) {
        int64_t count = mk_min(PIECE, tensor->elements - first);
        MK_TRY(mk_file_read(tensor->file, tensor->offset + first * width, count * width, &piece,
                            error));
        for (int64_t i = 0; i < count; i++)
            values[first + i] = tensor->format == MOEKIT_F16    ? mk_from_f16(piece.halves[i])
                                : tensor->format == MOEKIT_BF16 ? mk_from_bf16(piece.halves[i])
                                                                : (float)piece.doubles[i];
    }
    return MOEKIT_OK;
}

static moekit_status read_tensors(const struct mk_tensors *tensors, moekit_mlp *mlp,
                                  moekit_error *error) {
    for (int64_t i = 0; i < mk_mlp_tensor_count(&mlp->spec); i++) {
        struct mk_mlp_tensor ours = mk_mlp_tensor(&mlp->spec, i);
        MK_TRY(read_tensor(mk_tensors_find(tensors, ours.parameter.name), mlp->values + ours.place,
                           error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_mlp_open(const char *path, const moekit_options *options, moekit_mlp **mlp,
                              moekit_error *error) {
    MK_REQUIRE(mlp, error);
    *mlp = NULL;
    MK_REQUIRE(path, error);
    struct mk_checkpoint *checkpoint = NULL;
    moekit_mlp_spec spec;
    moekit_mlp *opened = NULL;
    moekit_status status = open_checked(path, &checkpoint, &spec, error);
    if (status == MOEKIT_OK) status = mk_mlp_allocate(&spec, options, &opened, error);
    if (status == MOEKIT_OK) status = read_tensors(&checkpoint->tensors, opened, error);
    close_checkpoint(checkpoint);
    if (status == MOEKIT_OK) *mlp = opened;
    else moekit_mlp_free(opened);
    return status;
}
