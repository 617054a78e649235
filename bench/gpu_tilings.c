/* Times a layer on a CUDA card with each candidate tiling, and prints the best for each token
 * count. That is the evidence for the table in src/gpu/cuda/tiling.c.
 *
 * usage: gpu_tilings PRESET FORMAT TOKENS...
 *
 * Calls replay from a graph, each with the next layer and other tokens, so weights come from
 * memory. */
#include "base/random.h"
#include "bench/presets.h"
#include "gpu/cuda_api.h"
#include "gpu/placement.h"
#include "os/clock.h"
#include <stdio.h>
#include <stdlib.h>

enum { MAX_LAYERS = 4, MAX_CALLS = 32, INPUT_TOKENS = 3 * 4096 };

#define GRAPH_FUNCTIONS(X)                                                                         \
    X(unsigned, cuCtxSetCurrent, void *)                                                           \
    X(unsigned, cuStreamCreate, void **, unsigned)                                                 \
    X(unsigned, cuStreamBeginCapture_v2, void *, unsigned)                                         \
    X(unsigned, cuStreamEndCapture, void *, void **)                                               \
    X(unsigned, cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                  \
    X(unsigned, cuGraphLaunch, void *, void *)                                                     \
    X(unsigned, cuGraphExecDestroy, void *)                                                        \
    X(unsigned, cuGraphDestroy, void *)

static struct { GRAPH_FUNCTIONS(MK_API_POINTER) } api;

#define DRIVER(function, ...)                                                                      \
    if (api.function(__VA_ARGS__)) return mk_fail(error, MOEKIT_ERR_DEVICE, #function " failed")

struct sweep {
    moekit_device *device;
    moekit_workspace *workspace;
    moekit_layer *layers[MAX_LAYERS];
    int layer_count;
    void *stream;
    moekit_device_array x, y;
};

static moekit_status queue_calls(const struct sweep *s, int64_t tokens, int64_t calls,
                                 moekit_error *error) {
    for (int64_t i = 0; i < calls; i++) {
        moekit_device_call call = {sizeof call,
                                   s->stream,
                                   tokens,
                                   mk_array_at(s->x, i * tokens * s->layers[0]->info.hidden * 2),
                                   s->y,
                                   .x_format = MOEKIT_BF16,
                                   .y_format = MOEKIT_BF16};
        MK_TRY(moekit_device_forward(s->layers[i % s->layer_count], s->workspace, &call, error));
    }
    return MOEKIT_OK;
}

/* A NULL tiling is the library's own choice. */
static moekit_status time_tiling(const struct sweep *s, const struct mk_cuda_tiling *tiling,
                                 int64_t tokens, double *microseconds, moekit_error *error) {
    int64_t calls = mk_min(tokens <= 8 ? MAX_CALLS : 8, INPUT_TOKENS / tokens);
    void *graph = NULL;
    void *ready = NULL;
    s->device->cuda.forced = tiling;
    MK_TRY(queue_calls(s, tokens, 1, error));
    DRIVER(cuStreamBeginCapture_v2, s->stream, MK_CU_STREAM_CAPTURE_MODE_RELAXED);
    MK_TRY(queue_calls(s, tokens, calls, error));
    DRIVER(cuStreamEndCapture, s->stream, &graph);
    DRIVER(cuGraphInstantiateWithFlags, &ready, graph, 0);
    double seconds = 0;
    for (int replays = 1; seconds < 0.01; replays *= 4) {
        DRIVER(cuGraphLaunch, ready, s->stream);
        MK_TRY(moekit_device_wait(s->device, s->stream, error));
        double start = mk_seconds_now();
        for (int i = 0; i < replays; i++) DRIVER(cuGraphLaunch, ready, s->stream);
        MK_TRY(moekit_device_wait(s->device, s->stream, error));
        seconds = mk_seconds_now() - start;
        *microseconds = 1e6 * seconds / (double)(replays * calls);
    }
    DRIVER(cuGraphExecDestroy, ready);
    DRIVER(cuGraphDestroy, graph);
    return MOEKIT_OK;
}

#define GEMV(warps, parts, percent)                                                                \
    { MK_CUDA_GEMV, .gate_up_warps = (warps), .down_parts = (parts), .prefetch_percent = (percent) }
#define MMA(tokens, count)                                                                         \
    { MK_CUDA_MMA, .tile_tokens = (tokens), .stages = (count) }
#define WGMMA(tokens, count)                                                                       \
    { MK_CUDA_WGMMA, .tile_tokens = (tokens), .stages = (count) }

static const struct mk_cuda_tiling candidates[] = {
    GEMV(2, 1, 25), GEMV(2, 2, 25), GEMV(4, 1, 25), GEMV(4, 2, 0),  GEMV(4, 2, 12), GEMV(4, 2, 25),
    GEMV(4, 2, 50), GEMV(4, 3, 25), GEMV(4, 4, 25), GEMV(8, 2, 25), GEMV(8, 3, 25), MMA(8, 2),
    MMA(8, 3),      MMA(8, 4),      MMA(8, 6),      MMA(16, 3),     MMA(16, 4),     MMA(32, 2),
    MMA(32, 3),     MMA(32, 4),     MMA(64, 3),     MMA(96, 3),     WGMMA(16, 4),   WGMMA(16, 12),
    WGMMA(32, 12),  WGMMA(64, 12),  WGMMA(96, 12),  WGMMA(128, 12), WGMMA(144, 3),  WGMMA(144, 12),
};

/* Tiles far smaller or larger than the experts' load would only waste the card's time. */
static bool is_plausible(const struct sweep *s, const struct mk_cuda_tiling *tiling,
                         int64_t tokens) {
    int64_t load = tokens * s->layers[0]->info.top_k / s->layers[0]->info.experts;
    if (!s->device->cuda.usable[tiling->form]) return false;
    if (tiling->form == MK_CUDA_GEMV) return tokens <= MK_CUDA_MAX_GEMV_TOKENS;
    return tiling->tile_tokens >= mk_min(load / 2, 64) && tiling->tile_tokens <= 32 + 4 * load;
}

static void print_tiling(const struct mk_cuda_tiling *t) {
    if (t->form == MK_CUDA_GEMV)
        printf("gemv %d/%d/%d%%", t->gate_up_warps, t->down_parts, t->prefetch_percent);
    else printf("%s %dx%d", mk_cuda_form_names[t->form], t->tile_tokens, t->stages);
}

static moekit_status sweep_tilings(const struct sweep *s, int64_t tokens, moekit_error *error) {
    MK_TRY(mk_check_range("the number of tokens", tokens, 1, INPUT_TOKENS, error));
    const struct mk_cuda_tiling *best = NULL;
    double least = INFINITY;
    double time = 0;
    printf("  %" PRId64 " tokens:", tokens);
    for (const struct mk_cuda_tiling *t = candidates; t < candidates + MK_COUNT(candidates); t++) {
        if (!is_plausible(s, t, tokens)) continue;
        MK_TRY(time_tiling(s, t, tokens, &time, error));
        putchar(' ');
        print_tiling(t);
        printf(" %.1f,", time);
        if (time < least) best = t;
        least = fmin(least, time);
    }
    MK_TRY(time_tiling(s, NULL, tokens, &time, error));
    printf("\nbest at %5" PRId64 " tokens: %8.1f us (the table's choice: %8.1f) ", tokens, least,
           time);
    if (best) print_tiling(best);
    putchar('\n');
    return MOEKIT_OK;
}

static moekit_status upload_tokens(struct sweep *s, int64_t hidden, moekit_error *error) {
    int64_t count = INPUT_TOKENS * hidden;
    MK_TRY(moekit_device_allocate(s->device, count * 2, &s->x, error));
    MK_TRY(moekit_device_allocate(s->device, count * 2, &s->y, error));
    uint16_t *x = malloc(count * 2);
    if (!x) return mk_fail_memory(error, "the tokens");
    uint64_t state = 1;
    for (int64_t i = 0; i < count; i++)
        x[i] = mk_to_bf16(0x1.Bp-31F * (float)(int32_t)mk_random_bits(&state));
    moekit_status status = moekit_device_upload(s->device, NULL, s->x, x, count * 2, error);
    free(x);
    return status;
}

/* The process ends afterwards, so nothing is freed. */
static moekit_status run(int argc, char **argv, moekit_error *error) {
    static const char *const names[] = {GRAPH_FUNCTIONS(MK_API_NAME)};
    static struct sweep s;
    static struct preset_weights weights;
    const struct preset *preset = NULL;
    struct recipe recipe;
    if (argc < 4)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "usage: gpu_tilings PRESET FORMAT TOKENS...");
    MK_TRY(find_preset(argv[1], &preset, error));
    MK_TRY(find_recipe(argv[2], &recipe, error));
    struct preset routed = *preset;
    routed.shared_intermediate_size = 0;
    routed.shared_router = false;
    MK_TRY(make_preset_weights(&routed, &recipe, &weights, error));
    weights.spec.router = &weights.router;
    struct recipe bf16 = {.weights = MOEKIT_BF16};
    MK_TRY(random_matrix(&bf16, preset->experts, preset->hidden, &(uint64_t){1}, &weights.router,
                         error));

    moekit_device_options where = moekit_default_device_options();
    MK_TRY(moekit_device_open(&where, &s.device, error));
    MK_TRY(mk_load_api("CUDA", "libcuda.so.1", names, MK_COUNT(names), &api, error));
    DRIVER(cuCtxSetCurrent, s.device->info.context);
    DRIVER(cuStreamCreate, &s.stream, 1);
    MK_TRY(moekit_workspace_create(&s.workspace, error));
    moekit_options options = {sizeof options, .device = s.device};
    while (s.layer_count < MAX_LAYERS &&
           s.device->held_bytes < 20 * (int64_t)s.device->properties.l2_bytes) {
        MK_TRY(moekit_layer_create(&weights.spec, &options, &s.layers[s.layer_count], error));
        MK_TRY(moekit_layer_load(s.layers[s.layer_count++], error));
    }
    MK_TRY(upload_tokens(&s, preset->hidden, error));
    printf("%s in %s on %s, without a shared expert\n", preset->name, recipe.name,
           s.device->info.name);
    for (int i = 3; i < argc; i++) MK_TRY(sweep_tilings(&s, strtol(argv[i], NULL, 10), error));
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    moekit_error error;
    if (run(argc, argv, &error) == MOEKIT_OK) return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
