/* The input is a packed file, for the model in $MOEKIT_FUZZ_PACKED_MODELS that its header names.
 *
 * As it is, it must be refused or give the bits of the model alone. It is then tried again with its
 * checksums made right, as a hostile file's would be, and must only be safe to use. */
#include "checkpoint/safetensors.h"
#include "harness.h"
#include "store/checksum.h"
#include "store/packed_file.h"
#include <stdio.h>
#include <stdlib.h>

enum { LAYER = 1, TOKENS = 4, MOST_HIDDEN = 256, BUDGET = 48 << 10 };

struct result {
    float y[TOKENS * MOST_HIDDEN];
};

static bool run(moekit_model *model, const moekit_options *options, struct result *result) {
    static const int32_t token_ids[TOKENS];
    moekit_error error = {0};
    moekit_layer *layer = NULL;
    moekit_workspace *workspace = NULL;
    if (!fuzz_succeeded(moekit_model_layer(model, LAYER, options, &layer, &error), &error))
        return false;
    fuzz_require(moekit_workspace_create(&workspace, NULL) == MOEKIT_OK, "memory for a run");
    float *y = result->y;
    for (int i = 0; i < TOKENS * MOST_HIDDEN; i++) y[i] = (float)(i * 7 % 11 - 5) / 4;
    bool ran =
        fuzz_succeeded(moekit_forward(layer, workspace, y, token_ids, TOKENS, y, &error), &error);
    moekit_workspace_free(workspace);
    moekit_layer_free(layer);
    return ran;
}

static void reseal_layer(const struct mk_tensors *tensors, uint64_t header, uint8_t *data) {
    const struct mk_tensor *index = mk_tensors_find(tensors, "layers.1.index");
    const struct mk_tensor *runs = mk_tensors_find(tensors, "layers.1.experts");
    struct mk_record record;
    for (int64_t i = 0; index && runs && i < index->bytes / (int64_t)sizeof record; i++) {
        int64_t position = index->offset + i * (int64_t)sizeof record;
        memcpy(&record, data + position, sizeof record);
        if (record.offset >= 0 && record.bytes > 0 && record.bytes <= runs->bytes - record.offset)
            record.checksum = mk_checksum(data + runs->offset + record.offset, record.bytes, 0);
        record.seal = mk_record_seal(&record, header, position);
        memcpy(data + position, &record, sizeof record);
    }
}

/* Returns false if the container is too broken to say where the checksums are. */
static bool reseal(const char *path, uint8_t *data) {
    struct mk_checkpoint *container = calloc(1, sizeof *container);
    fuzz_require(container, "memory for a container");
    const struct mk_tensor *sum = mk_safetensors_add(container, path, NULL) == MOEKIT_OK
                                      ? mk_tensors_find(&container->tensors, "checksum")
                                      : NULL;
    bool found = sum && sum->bytes == sizeof(uint64_t);
    if (found) {
        uint64_t header = mk_checksum(data, sum->offset, 0);
        memcpy(data + sum->offset, &header, sizeof header);
        reseal_layer(&container->tensors, header, data);
    }
    mk_checkpoint_close(container);
    free(container);
    return found;
}

static moekit_model *model_of(const uint8_t *data, size_t size) {
    static moekit_model *models[10];
    static const char key[] = "\"source\":\"";
    const char *name = memmem(data, size ? size - 1 : 0, key, sizeof key - 1);
    int number = name ? (uint8_t)name[sizeof key - 1] - '0' : 0;
    if (number < 0 || number >= MK_COUNT(models)) number = 0;
    char path[MK_PATH_MAX];
    snprintf(path, sizeof path, "%s/%d", getenv("MOEKIT_FUZZ_PACKED_MODELS"), number);
    if (!models[number]) moekit_model_open(path, &models[number], NULL);
    fuzz_require(models[number] || number, "the first model opens");
    return models[number];
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moekit_model *model = model_of(data, size);
    if (!model) return 0;
    uint64_t choice = mk_checksum(data, (int64_t)size, 0);
    moekit_options options = moekit_default_options();
    options.threads = 1;
    options.precision = (moekit_precision)(choice % (MOEKIT_PRECISION_FINE + 1));
    moekit_cache_options cache = {sizeof cache, BUDGET, .readers = 1};
    if (choice >> 61 == 0) moekit_cache_create(&cache, &options.cache, NULL);
    options.packed = fuzz_write("experts.moekit", data, size);

    static struct result got;
    static struct result wanted;
    moekit_packed_info info = moekit_default_packed_info();
    if (run(model, &options, &got) &&
        moekit_model_find_packed(model, &options, &info, NULL) == MOEKIT_OK && !info.calibrated) {
        moekit_options plain = options;
        plain.packed = "";
        plain.quantize = info.quantize;
        fuzz_require(run(model, &plain, &wanted) &&
                         !memcmp((char *)&got, (char *)&wanted, sizeof got),
                     "a packed file that is accepted changes no bit");
    }

    uint8_t *copy = malloc(size + 1);
    fuzz_require(copy, "memory for a copy");
    memcpy(copy, data, size);
    if (reseal(options.packed, copy)) {
        options.packed = fuzz_write("experts.moekit", copy, size);
        run(model, &options, &got);
    }
    free(copy);
    moekit_cache_free(options.cache);
    return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* Nearly all of a file is weights, and a change of length breaks all of it. So most mutations keep
 * the length, and fall on the JSON or on the records, which end at the first multiple of 4096. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    enum { WINDOW = 32 };
    if (size < MK_RUN_ALIGNMENT || seed % 8 == 0) return LLVMFuzzerMutate(data, size, most);
    size_t reach = seed % 8 == 1 ? size : MK_RUN_ALIGNMENT;
    LLVMFuzzerMutate(data + seed / 8 % (reach - WINDOW), WINDOW, WINDOW);
    return size;
}
