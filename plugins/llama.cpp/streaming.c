#include "streaming.h"

#include "cluster.h"
#include "gpus.h"
#include "log.h"
#include "packed_file.h"
#include "settings.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static moekit_cache *_Atomic cache;

static moekit_cache_counters counters_of(moekit_cache *counted) {
    moekit_cache_counters counters = moekit_default_cache_counters();
    moekit_cache_count(counted, &counters);
    return counters;
}

/* The weights in RAM other than the experts. The system counts their mapped pages as free. */
static int64_t other_bytes(const struct model *model) {
    if (has_gpu()) return model->other_bytes;
    int64_t bytes = gguf_files_bytes(model->files);
    for (const struct weights *weights = model->weights; weights; weights = weights->next)
        if (is_stack(weights->role)) bytes -= weights->origin.bytes;
    return bytes > 0 ? bytes : 0;
}

static moekit_status share_cache(const struct model *model, moekit_error *error) {
    moekit_cache_options options = settings.cache;
    options.reserve = other_bytes(model);
    if (settings.cluster && !options.memory)
        options.memory = moekit_cluster_budget(settings.cluster, options.reserve);
    pthread_mutex_lock(&lock);
    moekit_cache *made = NULL;
    moekit_status status = cache ? MOEKIT_OK : moekit_cache_create(&options, &made, error);
    if (made) cache = made;
    pthread_mutex_unlock(&lock);
    if (made && !settings.cluster && counters_of(made).budget != MOEKIT_UNLIMITED)
        log_line("experts have a budget of %.2f GiB, and are read from the file as they are needed",
                 (double)counters_of(made).budget / (1 << 30));
    return status;
}

/* Asked again for each layer, since the types of those still to come may grow more in packing. */
static bool must_stream(const struct model *model, const struct block *block) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(block->layer, &info);
    double needed = 0;
    for (const struct weights *weights = model->weights; weights; weights = weights->next)
        if (is_stack(weights->role) && !weights->linears &&
            (weights->block == block || !weights->block->layer))
            needed += (double)ggml_nbytes(weights->tensor);
    needed *= (double)info.packed_bytes / (double)info.bytes;
    return needed > (double)moekit_automatic_budget(other_bytes(model));
}

static int64_t packed_bytes_of(const moekit_layer *layer) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    return info.packed_bytes;
}

/* Expanding at most doubles the experts, and they should then take at most half of the budget. */
static bool has_room_to_expand(const struct model *model) {
    int64_t stored = 0;
    for (const struct weights *weights = model->weights; weights; weights = weights->next)
        if (is_stack(weights->role)) stored += (int64_t)ggml_nbytes(weights->tensor);
    return 2 * stored <= moekit_automatic_budget(other_bytes(model)) / 2;
}

/* Replaces the block's layer, which is not loaded yet, if memory is plentiful. moekit cannot judge
 * that for a caller's own matrices, since it sees one layer at a time. */
static moekit_status choose_codebooks(struct model *model, struct block *block,
                                      const moekit_layer_spec *spec, moekit_options options,
                                      moekit_error *error) {
    if (options.codebooks != MOEKIT_CODEBOOKS_AUTO || options.packed) return MOEKIT_OK;
    if (!model->expands && !has_room_to_expand(model)) return MOEKIT_OK;
    int64_t as_indices = packed_bytes_of(block->layer);
    moekit_layer_free(block->layer);
    block->layer = NULL;
    options.codebooks = MOEKIT_CODEBOOKS_EXPANDED;
    TRY(moekit_layer_create(spec, &options, &block->layer, error));
    if (model->expands || packed_bytes_of(block->layer) == as_indices) return MOEKIT_OK;
    model->expands = true;
    log_line("memory is plentiful, so IQ1 to IQ3 experts are expanded for speed. "
             "MOEKIT_CODEBOOKS=indices keeps them at about their stored size");
    return MOEKIT_OK;
}

static moekit_status list_mappings(const struct block *block, moekit_layer_spec *spec,
                                   moekit_mapping mappings[PROJECTIONS], moekit_error *error) {
    spec->mapping_count = 0;
    spec->mappings = mappings;
    for (int p = 0; p < PROJECTIONS; p++) {
        const struct origin *origin = block->stacks[p] ? &block->stacks[p]->origin : NULL;
        if (!origin || !origin->data) continue;
        TRY(origin_check(origin, error));
        moekit_mapping *mapping = &mappings[spec->mapping_count++];
        *mapping = moekit_default_mapping();
        mapping->path = origin->path;
        mapping->address = origin->data;
        mapping->offset = origin->offset;
        mapping->bytes = origin->bytes;
    }
    return MOEKIT_OK;
}

moekit_status make_streamed_or_whole(struct block *block, moekit_layer_spec spec,
                                     moekit_options options, moekit_error *error) {
    struct model *model = block->stacks[MOEKIT_DOWN]->model;
    spec.index = block->number;
    moekit_mapping mappings[PROJECTIONS];
    TRY(choose_packed_file(block, &options, error));
    /* A packed file knows its source by the file, so the stored bytes then stay unread. */
    if (options.packed) TRY(list_mappings(block, &spec, mappings, error));
    if (!model->streams && !settings.wants_cache) {
        TRY(moekit_layer_create(&spec, &options, &block->layer, error));
        model->streams = must_stream(model, block);
        if (!model->streams) {
            TRY(choose_codebooks(model, block, &spec, options, error));
            return moekit_layer_load(block->layer, error);
        }
        moekit_layer_free(block->layer);
        block->layer = NULL;
    }
    TRY(list_mappings(block, &spec, mappings, error));
    TRY(share_cache(model, error));
    options.cache = cache;
    options.cluster = settings.cluster;
    TRY(moekit_layer_create(&spec, &options, &block->layer, error));
    return settings.cluster ? cluster_load(block->layer, error) : MOEKIT_OK;
}

bool count_cache(moekit_cache_counters *counters) {
    moekit_cache *counted = cache;
    if (counted) *counters = counters_of(counted);
    return counted != NULL;
}

void save_cache(void) {
    moekit_error error;
    if (cache && moekit_cache_save(cache, &error) != MOEKIT_OK) log_line("%s", error.message);
}

static void log_counters(void) {
    moekit_cache_counters c = counters_of(cache);
    log_line(
        "cache: hits=%lld misses=%lld prefetches=%lld evictions=%lld bytes_read=%lld waited=%.3f",
        (long long)c.hits, (long long)c.misses, (long long)c.prefetches, (long long)c.evictions,
        (long long)c.bytes_read, c.seconds_waited);
}

void finish_cache(void) {
    save_cache();
    if (cache && settings.stats) log_counters();
    moekit_cache_free(atomic_exchange(&cache, NULL));
}
