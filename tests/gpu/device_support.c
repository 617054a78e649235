#include "device_support.h"

moekit_device *device;
moekit_device_options device_options;
bool thorough;

const struct preset odd = {.hidden = 70,
                           .intermediate_size = 37,
                           .experts = 6,
                           .top_k = 3,
                           .shared_intermediate_size = 150,
                           .shared_router = true,
                           .limit = 2};

const double tolerances[] = {[MOEKIT_PRECISION_FAST] = 0.02, [MOEKIT_PRECISION_F32] = 1e-5};

moekit_options on_device(moekit_precision precision) {
    moekit_options options = options_with(precision, 2, NULL);
    options.device = device;
    return options;
}

moekit_layer *reference_of(const moekit_layer_spec *spec, moekit_quantize quantize) {
    moekit_options options = options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL);
    options.quantize = quantize;
    return layer_of(spec, options);
}

bool takes_cuda_backend(const moekit_layer *layer) {
    return layer->offloaded->backend == &mk_cuda_backend;
}

moekit_device_info counters(void) {
    moekit_device_info info = moekit_default_device_info();
    moekit_device_describe(device, &info);
    return info;
}

float *forward(const moekit_layer *layer, const float *x, int64_t tokens) {
    float *y = TAKE(float, tokens * layer->info.hidden);
    OK(moekit_forward(layer, workspace, x, NULL, tokens, y, &failure));
    return y;
}

struct allocation {
    moekit_device_array array;
    int64_t bytes;
};

static void release_allocation(void *object) {
    const struct allocation *allocation = object;
    moekit_device_free(device, allocation->array, allocation->bytes);
}

moekit_device_array upload(const void *data, int64_t bytes) {
    struct allocation *allocation = at_end(TAKE(struct allocation, 1), release_allocation);
    allocation->bytes = bytes + 4;
    OK(moekit_device_allocate(device, allocation->bytes, &allocation->array, &failure));
    moekit_device_array array = {allocation->array.memory, 4};
    if (data) OK(moekit_device_upload(device, NULL, array, data, bytes, &failure));
    return array;
}

void *download(moekit_device_array array, int64_t bytes) {
    void *data = take(bytes);
    OK(moekit_device_download(device, NULL, data, array, bytes, &failure));
    return data;
}
