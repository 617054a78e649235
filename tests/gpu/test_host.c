/* Device arrays, budgets, limits and refusals. */
#include "device_support.h"
#include <moekit/ops.h>
#include <pthread.h>

static void a_warm_call_only_launches(void **state) {
    const moekit_layer *layer =
        layer_of(&weights_of(&odd, "int4-g32")->spec, on_device(MOEKIT_PRECISION_FAST));
    for (int64_t tokens = 1; tokens < 50; tokens += 40) {
        int64_t bytes = tokens * odd.hidden * 4;
        float *x = random_floats(tokens * odd.hidden, 1);
        float *want = forward(layer, x, tokens);
        moekit_device_call call = {sizeof call, .tokens = tokens, .x = upload(x, bytes),
                                   .ids = upload(NULL, tokens * odd.top_k * 4)};
        call.y = call.x;
        moekit_device_info before = counters();
        OK(moekit_device_forward(layer, workspace, &call, &failure));
        moekit_device_info after = counters();
        assert_int_equal(after.launches - before.launches,
                         takes_cuda_backend(layer) ? (tokens == 1 ? 3 : 7) : (tokens == 1 ? 5 : 8));
        assert_int_equal(after.allocations + after.uploads + after.downloads,
                         before.allocations + before.uploads + before.downloads);
        assert_memory_equal(download(call.y, bytes), want, bytes);
        int32_t *ids = TAKE(int32_t, tokens * odd.top_k);
        OK(moekit_route(layer, workspace, x, NULL, tokens, ids, TAKE(float, tokens *odd.top_k),
                        &failure));
        assert_memory_equal(download(call.ids, tokens * odd.top_k * 4), ids,
                            tokens * odd.top_k * 4);
    }
}

/* Released programs hand over the struct as it then was, or zeroed. */
static void a_shorter_or_zeroed_info_is_filled(void **state) {
    moekit_device_info info = {.wgmma_tokens = -1};
    moekit_device_describe(device, &info);
    assert_int_equal(info.size, offsetof(moekit_device_info, mma_gemv_tokens));
    assert_int_equal(info.memory, counters().memory);
    assert_int_equal(info.wgmma_tokens, -1);
}

static int64_t expert_bytes(const moekit_layer *layer) {
    return layer->offloaded->backend->expert_bytes(layer, 0);
}

/* Gives the experts that are on the device, a bit each. None of them may be on the host too. */
static int placed_experts(const moekit_layer *layer) {
    bool resident[8];
    OK(moekit_layer_resident(layer, resident, &failure));
    int bits = 0;
    for (int e = 0; e < odd.experts; e++) {
        bits |= resident[e] << e;
        if (resident[e]) assert_false(mk_expert_weights(layer, e, MOEKIT_UP)->loaded);
    }
    return bits;
}

static void the_cpu_computes_what_the_budget_leaves(void **state) {
    enum { TOKENS = 40 };
    struct preset_weights *weights = weights_of(&odd, "int4-g32");
    weights->routing.scale = 2.5F;
    const moekit_layer *reference = reference_of(&weights->spec, MOEKIT_QUANTIZE_NONE);
    float *x = random_floats(TOKENS * odd.hidden, 1);
    float *want = forward(reference, x, TOKENS);
    int32_t ids[TOKENS * 3];
    OK(moekit_route(reference, workspace, x, NULL, TOKENS, ids, TAKE(float, MK_COUNT(ids)),
                    &failure));
    for (int held = 0; held <= odd.experts; held++) {
        moekit_options options = on_device((moekit_precision)(held % 2));
        options.device_memory = held * expert_bytes(layer_of(&weights->spec, options)) + 1;
        moekit_cache_options small = {sizeof small, .memory = 40000};
        if (held == 1) OK(moekit_cache_create(&small, &options.cache, &failure));
        const moekit_layer *layer = layer_of(&weights->spec, options);
        moekit_cache_free(options.cache);
        for (int64_t tokens = 1; tokens <= TOKENS; tokens += TOKENS - 1) {
            int64_t left = counters().cpu_requests;
            check_rows("split", forward(layer, x, tokens), want, tokens, odd.hidden,
                       tolerances[options.precision]);
            for (int64_t i = 0; i < tokens * odd.top_k; i++) left += ids[i] >= held;
            assert_int_equal(counters().cpu_requests, left);
        }
        assert_int_equal(placed_experts(layer), (1 << held) - 1);
    }
}

static void the_most_used_experts_move_to_the_device(void **state) {
    const moekit_layer_spec *spec = &weights_of(&odd, "F32")->spec;
    const moekit_layer *reference = reference_of(spec, MOEKIT_QUANTIZE_NONE);
    moekit_options options = on_device(MOEKIT_PRECISION_F32);
    options.device_memory = 2 * expert_bytes(layer_of(spec, options));
    moekit_layer *layer = layer_of(spec, options);
    OK(moekit_layer_load(layer, &failure));
    float *x = random_floats(9 * odd.hidden, 1);
    static const int32_t ids[] = {5, 3, 5, 0, 3};
    OK(moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, 1, ids, x, 5,
                      TAKE(float, odd.hidden), &failure));
    int64_t held = counters().held_bytes;
    OK(moekit_device_place(layer, NULL, &failure));
    assert_int_equal(placed_experts(layer), 1 << 3 | 1 << 5);
    assert_int_equal(counters().held_bytes, held);
    OK(moekit_device_place(layer, (const int64_t[]){0, 7, 9, 1, 7, 0}, &failure));
    assert_int_equal(placed_experts(layer), 1 << 1 | 1 << 2);
    check_rows("placed", forward(layer, x, 9), forward(reference, x, 9), 9, odd.hidden,
               tolerances[options.precision]);
}

static float widen(moekit_format format, const void *values, int64_t i) {
    if (format == MOEKIT_F32) return ((const float *)values)[i];
    return (format == MOEKIT_F16 ? mk_from_f16 : mk_from_bf16)(((const uint16_t *)values)[i]);
}

/* `offset` moves both arrays off the alignment of 16 bytes that the quickest loads need. */
static void check_format(const moekit_layer *layer, const moekit_layer *reference,
                         moekit_format format, int64_t tokens, int64_t offset) {
    int64_t count = tokens * layer->info.hidden;
    int64_t bytes = moekit_row_bytes(format, count);
    float *x = random_floats(count, 1);
    uint16_t *narrow = TAKE(uint16_t, count);
    for (int64_t i = 0; i < count && format != MOEKIT_F32; i++) {
        uint16_t half = (uint16_t)((mk_random_bits(&seed) & 0x8FFF) | 0x3000); /* from 1/8 to 2 */
        narrow[i] = format == MOEKIT_F16 ? half : mk_to_bf16(x[i]);
        x[i] = widen(format, narrow, i);
    }
    moekit_device_call call = {sizeof call, .tokens = tokens,
                               .x = {upload(NULL, bytes).memory, offset}, .x_format = format,
                               .y_format = format};
    call.y = call.x;
    OK(moekit_device_upload(device, NULL, call.x, format == MOEKIT_F32 ? (void *)x : narrow, bytes,
                            &failure));
    OK(moekit_device_forward(layer, workspace, &call, &failure));
    const void *stored = download(call.y, bytes);
    float *y = TAKE(float, count);
    for (int64_t i = 0; i < count; i++) y[i] = widen(format, stored, i);
    check_rows(moekit_format_name(format), y, forward(reference, x, tokens), tokens,
               layer->info.hidden, 0.012);
}

static void activations_may_have_16_bits(void **state) {
    struct preset preset = odd;
    preset.hidden = 72;
    const moekit_layer_spec *spec = &weights_of(&preset, "BF16")->spec;
    const moekit_layer *reference = reference_of(spec, MOEKIT_QUANTIZE_NONE);
    moekit_options options = on_device(MOEKIT_PRECISION_FAST);
    const moekit_layer *whole = layer_of(spec, options);
    options.device_memory = 2 * expert_bytes(whole);
    const moekit_layer *split = layer_of(spec, options);
    for (moekit_format format = MOEKIT_F32; format <= MOEKIT_BF16; format++)
        for (int64_t tokens = 2; tokens < 40; tokens += 35) {
            check_format(whole, reference, format, tokens, 0);
            check_format(whole, reference, format, tokens, format == MOEKIT_F32 ? 4 : 2);
            check_format(split, reference, format, tokens, 0);
        }
    moekit_device_call call = {sizeof call, .tokens = 1, .x = upload(NULL, 4 * preset.hidden),
                               .x_format = MOEKIT_Q4_0};
    REFUSED(moekit_device_forward(whole, workspace, &call, &failure), "F32, F16 or BF16");
}

static void running_out_of_memory_leaves_the_layer_usable(void **state) {
    enum { LIMIT = 1 << 20, TOO_MANY = 500 };
    const moekit_layer_spec *spec = &weights_of(&odd, "F16")->spec;
    moekit_device_options limited = device_options;
    limited.memory_limit = LIMIT;
    if (limited.kind == MOEKIT_DEVICE_OPENCL) limited.context = counters().context;
    moekit_options options = on_device(MOEKIT_PRECISION_F32);
    OK(moekit_device_open(&limited, &options.device, &failure));
    const moekit_layer *layer = layer_of(spec, options);
    float *x = random_floats(TOO_MANY * odd.hidden, 1);
    float *y = TAKE(float, TOO_MANY *odd.hidden);
    moekit_device_array ballast;
    OK(moekit_device_allocate(options.device, LIMIT - 1000, &ballast, &failure));
    REFUSED(moekit_forward(layer, workspace, x, NULL, 1, y, &failure),
            "out of device memory: a layer");
    moekit_device_free(options.device, ballast, LIMIT - 1000);
    moekit_device_close(options.device);
    REFUSED(moekit_forward(layer, workspace, x, NULL, TOO_MANY, y, &failure), "scratch space");
    assert_int_equal(failure.status, MOEKIT_ERR_MEMORY);
    float *got = forward(layer, x, 10);
    assert_memory_equal(got, forward(layer_of(spec, on_device(MOEKIT_PRECISION_F32)), x, 10),
                        odd.hidden * 40);
}

struct caller {
    const moekit_layer *layer;
    float *x, *y;
    moekit_status status;
};

static void *call_from_thread(void *object) {
    struct caller *caller = object;
    moekit_workspace *own = NULL;
    caller->status = moekit_workspace_create(&own, NULL);
    for (int i = 0; i < 5 && caller->status == MOEKIT_OK; i++)
        caller->status = moekit_forward(caller->layer, own, caller->x, NULL, 2, caller->y, NULL);
    moekit_workspace_free(own);
    return NULL;
}

static void threads_share_a_layer(void **state) {
    enum { THREADS = 3 };
    const moekit_layer *layer =
        layer_of(&weights_of(&odd, "F16")->spec, on_device(MOEKIT_PRECISION_F32));
    struct caller callers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        callers[i] = (struct caller){layer, random_floats(2 * odd.hidden, 1),
                                     .y = TAKE(float, 2 * odd.hidden)};
        assert_int_equal(pthread_create(&threads[i], NULL, call_from_thread, &callers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(callers[i].status, MOEKIT_OK);
        assert_memory_equal(callers[i].y, forward(layer, callers[i].x, 2), odd.hidden * 8);
    }
}

static void fine_is_the_same_as_fast(void **state) {
    struct preset preset = {.hidden = 256, .intermediate_size = 256, .experts = 2, .top_k = 1};
    const moekit_layer_spec *spec = &weights_of(&preset, "Q4_K")->spec;
    float *x = random_floats(preset.hidden, 1);
    assert_memory_equal(forward(layer_of(spec, on_device(MOEKIT_PRECISION_FINE)), x, 1),
                        forward(layer_of(spec, on_device(MOEKIT_PRECISION_FAST)), x, 1),
                        preset.hidden * sizeof(float));
}

static void what_a_device_cannot_do_is_refused(void **state) {
    const moekit_layer_spec *spec = &weights_of(&odd, "F16")->spec;
    moekit_layer *layer = NULL;
    moekit_options options = on_device(MOEKIT_PRECISION_BF16);
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "fast or f32");
    options = on_device(MOEKIT_PRECISION_FAST);
    REFUSED(moekit_linear_create(spec->up, &options, &(moekit_linear *){NULL}, &failure),
            "only layers");
    REFUSED(mk_spec_layer(spec, (struct mk_shard){.parts = 2}, false, &options, &layer, &failure),
            "MPI");
    layer = layer_of(spec, options);
    REFUSED(moekit_backward(layer, workspace, NULL, NULL, NULL, 0, NULL, &failure), "on a device");
    REFUSED(moekit_layer_create_trainable(spec, &options, &(moekit_layer *){NULL}, &failure),
            "no device");
    REFUSED(moekit_layer_pin(layer, (const int32_t[]){0}, 1, &failure), "no pins");
    REFUSED(
        moekit_grouped_matmul(layer, workspace, MOEKIT_UP, NULL, TAKE(int64_t, 7), NULL, &failure),
        "separate");
    moekit_device_call call = {sizeof call, .tokens = 1};
    REFUSED(moekit_device_forward(layer, workspace, &call, &failure), "NULL");
    call.x = upload(NULL, 4 * odd.hidden);
    call.x.offset = 2;
    REFUSED(moekit_device_forward(layer, workspace, &call, &failure), "aligned");
    REFUSED(moekit_device_forward(reference_of(spec, 0), workspace, &call, &failure),
            "not on a device");
    options.device = NULL;
    options.device_memory = 1;
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "needs a device");

    moekit_device_options absent = device_options;
    static const char *const wrong[] = {"", "cud", "cuda:", "cuda:-1", "opencl:1x", "tpu"};
    for (int i = 0; i < MK_COUNT(wrong); i++)
        REFUSED(moekit_parse_device(wrong[i], &absent, &failure), "no device");
    absent.index = 99;
    REFUSED(moekit_device_open(&absent, &options.device, &failure), "device 99");
    assert_int_equal(failure.status, MOEKIT_ERR_DEVICE);
}

int run_host_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_warm_call_only_launches),
        TEST(a_shorter_or_zeroed_info_is_filled),
        TEST(the_cpu_computes_what_the_budget_leaves),
        TEST(the_most_used_experts_move_to_the_device),
        TEST(activations_may_have_16_bits),
        TEST(running_out_of_memory_leaves_the_layer_usable),
        TEST(threads_share_a_layer),
        TEST(fine_is_the_same_as_fast),
        TEST(what_a_device_cannot_do_is_refused),
    };
    return cmocka_run_group_tests_name("host", tests, NULL, NULL);
}
