#include "family/model.h"

#include "base/sized.h"
#include "family/bare.h"
#include "family/residual.h"
#include "options/settings.h"
#include "threads/fork.h"
#include <moekit/cluster.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct moekit_model {
    atomic_llong references; /* the caller's, and one for each layer */
    char *path;
    struct mk_catalog catalog;
    struct mk_model_home home;

    /* For layers that are given no cache. */
    pthread_mutex_t lock;
    int64_t budget;      /* the automatic budget when the first of them was made */
    moekit_cache *cache; /* made if they do not fit in that budget */
    struct total {
        struct mk_shard shard;
        int64_t bytes;                     /* of all layers; 0 until it has been needed */
    } totals[MOEKIT_QUANTIZE_INT4 + 1][2]; /* with codebook types expanded, and as indices */
};

static void release(void *object) {
    moekit_model *model = object;
    if (atomic_fetch_sub(&model->references, 1) > 1) return;
    moekit_cache_free(model->cache);
    pthread_mutex_destroy(&model->lock);
    mk_catalog_close(&model->catalog);
    free(model->path);
    free(model);
}

moekit_status moekit_model_open(const char *path, moekit_model **model, moekit_error *error) {
    MK_REQUIRE(model, error);
    *model = NULL;
    MK_REQUIRE(path, error);
    moekit_model *opened = calloc(1, sizeof *opened);
    if (!opened) return mk_fail_memory(error, "a model");
    opened->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    atomic_init(&opened->references, 1);
    opened->path = strdup(path);
    moekit_status status = opened->path ? mk_catalog_open(&opened->catalog, path, error)
                                        : mk_fail_memory(error, "a model");
    if (status != MOEKIT_OK) {
        release(opened);
        return status;
    }
    mk_model_home_of(opened->catalog.checkpoint.files[0].path, &opened->home);
    *model = opened;
    return MOEKIT_OK;
}

const struct mk_model_home *mk_model_home(const moekit_model *model) { return &model->home; }

moekit_status moekit_model_find_packed(const moekit_model *model, const moekit_options *options,
                                       moekit_packed_info *info, moekit_error *error) {
    MK_REQUIRE(model, error);
    return mk_report_packed(&model->home, options, info, error);
}

moekit_status mk_model_check_unchanged(const moekit_model *model, moekit_error *error) {
    const struct mk_checkpoint *checkpoint = &model->catalog.checkpoint;
    for (int64_t i = 0; i < checkpoint->file_count; i++) {
        const struct mk_file *file = &checkpoint->files[i];
        struct mk_file_info now;
        if (mk_descriptor_info(file->descriptor, &now) &&
            (now.bytes != file->bytes || now.modified != file->modified))
            return mk_fail(error, MOEKIT_ERR_IO, "%s: the file changed while it was being read",
                           file->path);
    }
    return MOEKIT_OK;
}

void moekit_model_close(moekit_model *model) {
    if (model) release(model);
}

const char *moekit_model_container(const moekit_model *model) {
    return model ? model->catalog.dialect->container : NULL;
}

const char *moekit_model_family(const moekit_model *model) {
    return model ? model->catalog.family_name : NULL;
}

void moekit_model_leave_adapter_to_host(moekit_model *model) {
    if (model) model->catalog.host_applies_adapter = true;
}

const char *moekit_model_notice(const moekit_model *model) {
    return model ? model->catalog.checkpoint.notice : NULL;
}

int64_t moekit_model_layer_count(const moekit_model *model) {
    return model ? model->catalog.layer_count : 0;
}

bool moekit_model_is_moe_layer(const moekit_model *model, int64_t index) {
    return index >= 0 && index < moekit_model_layer_count(model) && model->catalog.is_moe[index];
}

static moekit_status check_index(const moekit_model *model, int64_t index, moekit_error *error) {
    int64_t count = model->catalog.layer_count;
    if (index < 0 || index >= count)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: layer %" PRId64 " is out of range: the model has layers 0 to %" PRId64,
                       model->path, index, count - 1);
    if (model->catalog.is_moe[index]) return MOEKIT_OK;
    int64_t first = 0;
    while (!model->catalog.is_moe[first]) first++;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "%s: layer %" PRId64 " is not an MoE layer (it is dense, with no experts); the "
                   "first that is one is layer %" PRId64,
                   model->path, index, first);
}

static moekit_status in_context(const moekit_model *model, int64_t index, moekit_status status,
                                moekit_error *error) {
    if (status != MOEKIT_OK) mk_add_context(error, "%s: layer %" PRId64, model->path, index);
    return status;
}

moekit_status mk_model_describe(const moekit_model *model, int64_t index,
                                struct mk_description *description, moekit_error *error) {
    MK_REQUIRE(model, error);
    MK_TRY(check_index(model, index, error));
    MK_TRY(in_context(model, index, mk_catalog_describe(&model->catalog, index, description, error),
                      error));
    description->index = index;
    moekit_status status = mk_description_complete(description, error);
    if (status == MOEKIT_OK) return status;
    free(description->experts);
    description->experts = NULL;
    return in_context(model, index, status, error);
}

static struct mk_owner retain(moekit_model *model) {
    atomic_fetch_add(&model->references, 1);
    return (struct mk_owner){model, release};
}

moekit_status moekit_model_describe_layer(const moekit_model *model, int64_t index,
                                          moekit_layer_info *info, moekit_error *error) {
    struct mk_description description;
    MK_REQUIRE(info, error);
    MK_TRY(mk_model_describe(model, index, &description, error));
    mk_description_summarize(&description, MOEKIT_QUANTIZE_NONE, info);
    free(description.experts);
    return MOEKIT_OK;
}

/* A layer that cannot be described cannot be loaded, so it counts as 0. */
static int64_t count_all_bytes(const moekit_model *model, struct mk_shard shard,
                               moekit_quantize quantize, bool indexed) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < model->catalog.layer_count; i++) {
        struct mk_description description;
        if (!model->catalog.is_moe[i] ||
            mk_model_describe(model, i, &description, NULL) != MOEKIT_OK)
            continue;
        description.shard = shard;
        mk_description_set_indexed(&description, indexed);
        bytes = mk_min(bytes + mk_description_held_bytes(&description, quantize), INT64_MAX / 2);
        free(description.experts);
    }
    return bytes;
}

/* Says whether the model fits in a budget. Layers can differ in format, but not by much, so a
 * model that one layer shows to be far below the budget is not counted layer by layer. */
static bool fits(moekit_model *model, const struct mk_description *one, moekit_quantize quantize,
                 bool indexed, int64_t budget) {
    enum { WIDEST_RATIO = 16 };
    int64_t per_layer = budget / WIDEST_RATIO / model->catalog.layer_count;
    if (mk_description_held_bytes(one, quantize) <= per_layer) return true;
    struct total *total = &model->totals[quantize][indexed];
    if (!total->bytes || memcmp(&total->shard, &one->shard, sizeof one->shard) != 0)
        *total = (struct total){one->shard, count_all_bytes(model, one->shard, quantize, indexed)};
    return total->bytes <= budget;
}

/* Gives the layer a cache if the model needs one, and expands codebooks if memory is plentiful. */
static moekit_status fit_to_memory(moekit_model *model, const struct mk_description *description,
                                   moekit_options *options, moekit_error *error) {
    if (options->cache || options->precision == MOEKIT_PRECISION_REFERENCE) return MOEKIT_OK;
    if (options->device && !options->device_memory && !options->device_cache)
        return MOEKIT_OK; /* the host holds no expert */
    MK_TRY(mk_check_range("quantize", options->quantize, 0, MOEKIT_QUANTIZE_INT4, error));
    moekit_status status = MOEKIT_OK;
    mk_lock_against_fork(&model->lock);
    if (!model->budget && options->cluster)
        model->budget = moekit_cluster_budget(options->cluster, 0);
    if (!model->budget)
        model->budget =
            mk_max(1, moekit_automatic_budget(0) / mk_max(1, description->shard.sharers));
    if (options->codebooks == MOEKIT_CODEBOOKS_AUTO && mk_description_has_codebooks(description) &&
        fits(model, description, options->quantize, false, model->budget / 2))
        options->codebooks = MOEKIT_CODEBOOKS_EXPANDED;
    /* A leader's share is not known yet, and will follow from its cache's budget. */
    if (options->cluster ||
        !fits(model, description, options->quantize, mk_keeps_indices(options), model->budget)) {
        moekit_cache_options sized = moekit_default_cache_options();
        sized.memory = model->budget;
        if (!model->cache) status = moekit_cache_create(&sized, &model->cache, error);
        options->cache = model->cache;
    }
    mk_unlock_against_fork(&model->lock);
    return status;
}

static bool make_bare(struct mk_description *description) {
    mk_make_bare(description);
    return true;
}

/* How a layer is to differ from the checkpoint's. */
struct changes {
    struct mk_shard shard;
    mk_edit *edit;
    mk_adapt *adapt;
    void *context;
};

static moekit_status make_layer(moekit_model *model, int64_t index, struct changes changes,
                                const moekit_options *options, moekit_layer **layer,
                                moekit_error *error) {
    struct mk_description description;
    MK_REQUIRE(layer, error);
    *layer = NULL;
    moekit_options chosen = moekit_default_options();
    if (options) MK_TRY(mk_sized_read(&chosen, sizeof chosen, options, "options", error));
    MK_REQUIRE(model, error);
    moekit_packed_info packed;
    MK_TRY(mk_find_packed(&model->home, &chosen, &packed, error));
    if (packed.path[0])
        MK_TRY(mk_follow_packed(&chosen, packed.path, packed.quantize, packed.codebooks, error));
    /* Any other edit may change what a matrix's bytes mean. */
    chosen.packed = !changes.edit || changes.edit == make_bare ? packed.path : "";
    MK_TRY(mk_model_describe(model, index, &description, error));
    description.shard = changes.shard;
    moekit_status status = fit_to_memory(model, &description, &chosen, error);
    if (status == MOEKIT_OK && changes.adapt)
        status = changes.adapt(changes.context, &description, error);
    if (status == MOEKIT_OK && (!changes.edit || changes.edit(&description)))
        status = mk_layer_create(&description, retain(model), &chosen, layer, error);
    free(description.experts);
    return in_context(model, index, status, error);
}

moekit_status mk_model_layer_edited(moekit_model *model, int64_t index,
                                    const moekit_options *options, mk_edit *edit,
                                    moekit_layer **layer, moekit_error *error) {
    return make_layer(model, index, (struct changes){.edit = edit}, options, layer, error);
}

moekit_status mk_model_layer_adapted(moekit_model *model, int64_t index,
                                     const moekit_options *options, mk_adapt *adapt, void *context,
                                     moekit_layer **layer, moekit_error *error) {
    return make_layer(model, index, (struct changes){.adapt = adapt, .context = context}, options,
                      layer, error);
}

moekit_status mk_model_shard(moekit_model *model, int64_t index, struct mk_shard shard,
                             const moekit_options *options, moekit_layer **layer,
                             moekit_error *error) {
    return make_layer(model, index, (struct changes){.shard = shard}, options, layer, error);
}

moekit_status moekit_model_layer(moekit_model *model, int64_t index, const moekit_options *options,
                                 moekit_layer **layer, moekit_error *error) {
    return mk_model_layer_edited(model, index, options, NULL, layer, error);
}

moekit_status moekit_model_bare_layer(moekit_model *model, int64_t index,
                                      const moekit_options *options, moekit_layer **layer,
                                      moekit_error *error) {
    return mk_model_layer_edited(model, index, options, make_bare, layer, error);
}

moekit_status moekit_model_residual(moekit_model *model, int64_t index,
                                    const moekit_options *options, moekit_residual **residual,
                                    moekit_error *error) {
    MK_REQUIRE(residual, error);
    *residual = NULL;
    moekit_layer_info info = moekit_default_layer_info();
    MK_TRY(moekit_model_describe_layer(model, index, &info, error));
    struct mk_residual_description description;
    moekit_status status =
        mk_describe_residual(&model->catalog, index, info.hidden, &description, error);
    if (status == MOEKIT_OK)
        status = mk_residual_create(&description, retain(model), options, residual, error);
    return in_context(model, index, status, error);
}
