#include "disk_model.h"

#include "layer/layer.h"

enum { MOST_FILE_BYTES = 8 << 20 };

/* Addresses that must never be read. No system maps anything so high, so a read would crash. */
static const uintptr_t nowhere = (uintptr_t)0x80 << 48;

static void close_model(void *object) {
    struct disk_model *model = object;
    mk_close(model->descriptor);
    mk_remove_file(model->path);
}

static void free_cache(void *cache) { moekit_cache_free(cache); }

/* At an odd offset, as safetensors allow. */
static moekit_matrix move_to_file(struct disk_model *model, moekit_matrix matrix) {
    int64_t at = model->mapping.bytes + 1;
    model->mapping.bytes = at + matrix.rows * matrix.weights.row_stride;
    assert_true(model->mapping.bytes <= MOST_FILE_BYTES);
    memcpy(model->contents + at, matrix.weights.data, model->mapping.bytes - at);
    matrix.weights.data = (const uint8_t *)model->mapping.address + at;
    return matrix;
}

static void add_layer(struct disk_model *model, int index, bool mixed, moekit_precision precision) {
    enum { COUNT = DISK_EXPERTS + 1 };
    const struct preset preset = {
        .hidden = DISK_HIDDEN, .intermediate_size = 32, DISK_EXPERTS, DISK_TOP_K};
    moekit_layer_spec spec = weights_of(&preset, "F32")->spec;
    spec.router = matrix_of("F32", DISK_EXPERTS, DISK_HIDDEN);
    spec.index = index;
    moekit_matrix *matrices = TAKE(moekit_matrix, 3 * COUNT);
    int64_t intermediate_size = mixed ? 40 + 8 * index : 64;
    for (int e = 0; e < COUNT; e++) {
        const char *format = mixed && e % 3 == 1 ? "F32" : "Q8_0";
        matrices[e] = *matrix_of(format, intermediate_size, DISK_HIDDEN);
        matrices[COUNT + e] = *matrix_of(format, intermediate_size, DISK_HIDDEN);
        matrices[2 * COUNT + e] =
            *matrix_of(mixed ? "BF16" : format, DISK_HIDDEN, intermediate_size);
    }
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        if (on_disk) {
            moekit_matrix *moved = TAKE(moekit_matrix, 3 * COUNT);
            for (int i = 0; i < 3 * COUNT; i++) moved[i] = move_to_file(model, matrices[i]);
            matrices = moved;
        }
        spec.gate = matrices;
        spec.up = matrices + COUNT;
        spec.down = matrices + 2 * COUNT;
        spec.shared_gate = mixed ? spec.gate + DISK_EXPERTS : NULL;
        spec.shared_up = mixed ? spec.up + DISK_EXPERTS : NULL;
        spec.shared_down = mixed ? spec.down + DISK_EXPERTS : NULL;
        if (!on_disk) model->in_memory[index] = layer_of(&spec, options_with(precision, 1, NULL));
    }
    spec.mappings = &model->mapping;
    spec.mapping_count = 1;
    model->specs[index] = spec;
}

struct disk_model *disk_model_of(bool mixed, moekit_precision precision) {
    struct disk_model *model = TAKE(struct disk_model, 1);
    *model = (struct disk_model){.contents = take(MOST_FILE_BYTES)};
    name_scratch(model->path, "experts");
    model->descriptor = mk_open_for_writing(model->path);
    model->mapping = moekit_default_mapping();
    model->mapping.path = model->path;
    model->mapping.address = (const void *)nowhere; // NOLINT(performance-no-int-to-ptr)
    at_end(model, close_model);
    for (int i = 0; i < DISK_LAYERS; i++) add_layer(model, i, mixed, precision);
    assert_true(mk_write_at(model->descriptor, 0, model->mapping.bytes, model->contents));
    return model;
}

moekit_cache *cache_with(moekit_cache_options options) {
    moekit_cache *cache = NULL;
    options.size = sizeof options;
    OK(moekit_cache_create(&options, &cache, &failure));
    return at_end(cache, free_cache);
}

moekit_cache *cache_of(int64_t memory) {
    return cache_with((moekit_cache_options){.memory = memory});
}

const moekit_layer *cached_layer(const struct disk_model *model, int index, moekit_cache *cache,
                                 int64_t threads) {
    moekit_options options = options_with(model->in_memory[0]->settings.precision, threads, NULL);
    options.cache = cache;
    return layer_of(&model->specs[index], options);
}

int64_t buffer_bytes(const struct disk_model *model) {
    moekit_cache *cache = cache_of(MOEKIT_UNLIMITED);
    return cached_layer(model, DISK_LAYERS - 1, cache, 1)->cached_layer->largest;
}

moekit_cache_counters counters_in(moekit_cache *cache) {
    moekit_cache_counters counters = moekit_default_cache_counters();
    moekit_cache_count(cache, &counters);
    return counters;
}

void check_bits(const struct disk_model *model, int index, const moekit_layer *layer,
                int64_t tokens) {
    float *x = random_floats(tokens * DISK_HIDDEN, 1);
    float *want = TAKE(float, tokens *DISK_HIDDEN);
    OK(moekit_forward(model->in_memory[index], workspace, x, NULL, tokens, want, &failure));
    OK(moekit_forward(layer, workspace, x, NULL, tokens, x, &failure));
    assert_memory_equal(x, want, tokens * DISK_HIDDEN * sizeof *x);
}

moekit_status use_experts(const moekit_layer *layer, const int32_t *ids, int64_t count) {
    float *x = random_floats(DISK_HIDDEN, 1);
    return moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, 1, ids,
                          random_floats(count, 1), count, x, &failure);
}
