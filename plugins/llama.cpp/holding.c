#include "holding.h"

#include "gpus.h"
#include "log.h"
#include "settings.h"
#include <stdlib.h>

/* Packed bytes over stored bytes, from a layer of one small expert that is never loaded. */
static double growth(moekit_format format, moekit_quantize quantize) {
    enum { SIDE = 256 };
    static float zeros[SIDE * SIDE];
    moekit_matrix matrix = moekit_dense_matrix(format, SIDE, SIDE, zeros);
    moekit_routing routing = moekit_default_routing();
    routing.experts = routing.top_k = 1;
    moekit_layer_spec spec = moekit_default_layer_spec();
    spec.routing = &routing;
    spec.gate = spec.up = spec.down = &matrix;
    moekit_options options = settings.options;
    options.quantize = quantize;
    moekit_layer *layer;
    if (moekit_layer_create(&spec, &options, &layer, NULL) != MOEKIT_OK) return 1;
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    moekit_layer_free(layer);
    return (double)info.packed_bytes / (double)info.bytes;
}

int64_t packed_bytes(const struct ggml_tensor *tensor) {
    moekit_format format;
    find_format(tensor, &format);
    bool expert = is_stack(role_of(tensor));
    return (int64_t)(growth(format, expert ? settings.options.quantize : MOEKIT_QUANTIZE_NONE) *
                     (double)ggml_nbytes(tensor));
}

static bool wants_both(void) {
    return has_gpu() && settings.offload != OFFLOAD_NEVER && !has_budget();
}

int64_t estimated_bytes(const struct ggml_tensor *tensor) {
    int64_t stored = (int64_t)ggml_nbytes(tensor);
    enum role role = role_of(tensor);
    if (role == ROLE_NONE) return stored;
    return packed_bytes(tensor) + (wants_both() ? stored : 0);
}

bool will_stream(const struct trials *trials) {
    return trials->packed_bytes > 0 &&
           (has_budget() || trials->packed_bytes > moekit_automatic_budget(trials->other_bytes));
}

enum holding choose_holding(const struct trials *trials, int64_t bytes) {
    if (!wants_both()) return HOLD_PACKED;
    int64_t packed = trials->packed_bytes ? trials->packed_bytes : bytes;
    int64_t room = moekit_automatic_budget(trials->other_bytes);
    if (bytes + packed <= room) return HOLD_BOTH;
    /* Losing the GPU would slow prompts by more than moekit speeds generation up. But where not
     * even one copy fits, moekit's streaming is far ahead of the system's paging. */
    return bytes <= room ? HOLD_STORED : HOLD_PACKED;
}

void explain_holding(enum holding holding, int64_t bytes) {
    double gib = (double)bytes / (1 << 30);
    if (holding == HOLD_BOTH)
        log_line("%.2f GiB of experts are held twice: packed for moekit, and as stored for the "
                 "batches that go to the GPU. MOEKIT_OFFLOAD=never holds them once",
                 gib);
    else if (holding == HOLD_STORED)
        log_line("%.2f GiB of experts stay with llama.cpp: a packed copy does not fit beside the "
                 "one that the GPU reads. With MOEKIT_OFFLOAD=never moekit runs them, prompts too",
                 gib);
    else if (has_gpu())
        log_line("%.2f GiB of experts are held once, and no batch of theirs goes to the GPU: %s",
                 gib,
                 settings.offload == OFFLOAD_NEVER ? "offloading is off"
                 : has_budget()                    ? "they have a budget"
                                                   : "they do not fit in memory");
}
