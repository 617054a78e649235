/* The device cache: its results at every budget, and what it chooses to hold. */
#include "cached_model.h"
#include "variants.h"

enum { ALL = CACHED_LAYERS * CACHED_EXPERTS };

static void cache_of_every_size_matches_the_reference(void **state) {
    struct cached_model model =
        cached_model_with(1, (moekit_device_cache_options){.upload_tokens = 5});
    for (int64_t slots = 1; slots <= ALL; slots++) {
        give_slots(&model, slots);
        moekit_device_cache_counters before = cache_counters(&model);
        for (int step = 0; step < 4; step++) check_tokens(&model, step / 3, 1);
        check_tokens(&model, 0, PROMPT);
        moekit_device_cache_counters after = cache_counters(&model);
        assert_int_equal(after.reserved_bytes, after.expert_bytes / ALL * slots);
        assert_in_range(after.resident_bytes, 1, after.reserved_bytes);
        assert_true(after.hits > before.hits);
        assert_int_equal(after.misses == before.misses, slots == ALL);
        if (slots >= 4 && slots <= 8) assert_true(after.streamed > before.streamed);
    }
}

static void cache_holds_layers_of_several_formats(void **state) {
    static const char *const recipes[][2] = {{"BF16", "MXFP4"}, {"Q4_0+Q8_0", "int4-g32"}};
    for (int i = 0; i < MK_COUNT(recipes); i++) {
        struct cached_model model =
            cached_model_of(recipes[i][0], recipes[i][1], on_device((moekit_precision)i),
                            (moekit_device_cache_options){.upload_tokens = 4});
        give_slots(&model, 10);
        check_tokens(&model, 0, PROMPT);
        check_tokens(&model, 0, 3);
        moekit_device_cache_counters now = cache_counters(&model);
        assert_in_range(now.reserved_bytes, now.budget * 7 / 8, now.budget);
        assert_true(cached_experts(model.layers[0]) && cached_experts(model.layers[1]));
    }
}

static void cache_takes_the_optional_parts(void **state) {
    const struct variant_sizes sizes = {70, 45, 37};
    struct variant v;
    for (int i = 0; variant_at(i, "int8-row", sizes, &v); i += thorough ? 1 : 4) {
        float *x = random_floats(PROMPT * sizes.hidden, 1);
        float *want = forward(reference_of(v.spec, MOEKIT_QUANTIZE_NONE), x, PROMPT);
        moekit_options options = on_device(MOEKIT_PRECISION_F32);
        options.device_cache = device_cache_of((moekit_device_cache_options){.upload_tokens = 11});
        const moekit_layer *layer = layer_of(v.spec, options);
        int64_t slot = layer->offloaded->backend->slot_sizes(layer).slot;
        OK(moekit_device_cache_resize(options.device_cache, 4 * slot, &failure));
        for (int64_t tokens = PROMPT; tokens > 0; tokens -= PROMPT - 2)
            check_rows(v.name, forward(layer, x, tokens), want, tokens, sizes.hidden,
                       tolerances[MOEKIT_PRECISION_F32]);
    }
}

static void use(const moekit_layer *layer, const float *x, int32_t first, int32_t second) {
    OK(moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, 1, (int32_t[]){first, second}, x,
                      2, TAKE(float, CACHED_HIDDEN), &failure));
    OK(moekit_layer_wait(layer, &failure));
}

static void cache_follows_decoding_and_outlasts_a_prompt(void **state) {
    struct cached_model model =
        cached_model_with(6, (moekit_device_cache_options){.upload_tokens = 1});
    const moekit_layer *layer = model.layers[0];
    for (int step = 0; step < 30; step++) use(layer, model.x, step % 6, (step + 1) % 6);
    assert_int_equal(cached_experts(layer), 0x3F);
    for (int step = 0; step < 12; step++) use(layer, model.x, 6, 7);
    assert_int_equal(cached_experts(layer) >> 6, 3);

    /* The prompt is another layer's, and streams all eight of its experts through two slots. */
    moekit_device_cache_counters before = cache_counters(&model);
    int64_t left = counters().cpu_requests;
    check_rows("prompt", forward(model.layers[1], model.x, PROMPT), model.want[1], PROMPT,
               CACHED_HIDDEN, tolerances[model.precision]);
    moekit_device_cache_counters after = cache_counters(&model);
    assert_int_equal(after.streamed - before.streamed, after.misses - before.misses);
    assert_int_equal(after.evictions - before.evictions, 2);
    assert_int_equal(counters().cpu_requests, left);
    assert_int_equal(cached_experts(layer) >> 6, 3);
}

static void cache_with_a_fixed_placement_repeats_its_bits(void **state) {
    struct cached_model model =
        cached_model_with(8, (moekit_device_cache_options){.upload_tokens = 6, .fixed = true});
    const moekit_layer *layer = model.layers[1];
    float *token = forward(layer, model.x, 1);
    float *prompt = forward(layer, model.x, PROMPT);
    assert_true(cache_counters(&model).streamed > 0);
    for (int step = 0; step < 6; step++) use(layer, model.x, 6, 7);
    for (int round = 0; round < 2; round++) {
        assert_memory_equal(forward(layer, model.x, PROMPT), prompt,
                            sizeof *prompt * PROMPT * CACHED_HIDDEN);
        assert_memory_equal(forward(layer, model.x, 1), token, sizeof *token * CACHED_HIDDEN);
        assert_int_equal(cached_experts(layer), 7);
        give_slots(&model, 8);
    }
}

static void cache_tells_a_rule_what_is_resident(void **state) {
    struct cached_model model = cached_model_with(8, (moekit_device_cache_options){.fixed = true});
    check_tokens(&model, 0, 1);
    int32_t ids[PROMPT * 2];
    moekit_resident_rule rule = {sizeof rule, .bonus = 40};
    moekit_device_call call = mk_host_call(model.x, NULL, PROMPT, NULL);
    call.ids = mk_host_array(ids);
    call.rule = &rule;
    OK(moekit_device_forward(model.layers[0], workspace, &call, &failure));
    for (int i = 0; i < MK_COUNT(ids); i++) assert_in_range(ids[i], 0, 2);
}

static void cache_makes_a_token_with_a_wrong_id_nan(void **state) {
    struct cached_model model =
        cached_model_with(4, (moekit_device_cache_options){.upload_tokens = 1});
    int32_t ids[PROMPT * 2];
    for (int i = 0; i < MK_COUNT(ids); i++) ids[i] = i == 2 ? CACHED_EXPERTS : i % 9 - 1;
    int64_t bytes = sizeof(float) * PROMPT * CACHED_HIDDEN;
    moekit_device_call call = {sizeof call,
                               .tokens = PROMPT,
                               .x = upload(model.x, bytes),
                               .y = upload(NULL, bytes),
                               .ids = upload(ids, sizeof ids),
                               .weights = upload(model.x, sizeof ids),
                               .top_k = 2,
                               .routed = true};
    OK(moekit_device_forward(model.layers[0], workspace, &call, &failure));
    const float *y = download(call.y, bytes);
    for (int64_t t = 0; t < PROMPT; t++) assert_int_equal(isnan(y[t * CACHED_HIDDEN]) != 0, t == 1);
}

static void release_tape(void *tape) { moekit_tape_free(tape); }

static void cache_leaves_training_to_the_cpu(void **state) {
    const moekit_layer_spec *spec = &weights_of(&odd, "int4-g32")->spec;
    moekit_options options[] = {options_with(MOEKIT_PRECISION_FAST, 2, NULL),
                                on_device(MOEKIT_PRECISION_FAST)};
    options[1].device_cache = device_cache_of((moekit_device_cache_options){0});
    int64_t count = PROMPT * odd.hidden;
    float *x = random_floats(count, 1);
    float *dx[2];
    for (int side = 0; side < 2; side++) {
        const moekit_layer *layer = layer_of(spec, options[side]);
        moekit_tape *tape = NULL;
        OK(moekit_tape_create(false, &tape, &failure));
        at_end(tape, release_tape);
        float *y = forward(layer, x, PROMPT);
        OK(moekit_tape_forward(layer, workspace, tape, x, NULL, PROMPT, y, &failure));
        moekit_gradients gradients = {sizeof gradients, .x = dx[side] = TAKE(float, count)};
        OK(moekit_backward(layer, workspace, tape, y, NULL, PROMPT, &gradients, &failure));
    }
    assert_memory_equal(dx[1], dx[0], count * sizeof(float));
}

static void cache_refuses_what_it_cannot_do(void **state) {
    moekit_device_cache *cache = NULL;
    moekit_device_cache_options wrong = {sizeof wrong, .fixed = true};
    REFUSED(moekit_device_cache_create(device, &wrong, &cache, &failure), "needs a size");
    wrong.memory = -1;
    REFUSED(moekit_device_cache_create(device, &wrong, &cache, &failure), "memory");
    REFUSED(moekit_device_cache_create(NULL, NULL, &cache, &failure), "device is NULL");
    const moekit_layer_spec *spec = &weights_of(&odd, "F16")->spec;
    moekit_options options = on_device(MOEKIT_PRECISION_FAST);
    options.device_cache = device_cache_of((moekit_device_cache_options){0});
    moekit_layer *layer = layer_of(spec, options);
    REFUSED(moekit_device_place(layer, NULL, &failure), "itself");
    options.device_memory = 1;
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "either");
    options.device_memory = 0;
    options.device = NULL;
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "needs a device");
    OK(moekit_device_open(&device_options, &options.device, &failure));
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "not on the layer's device");
    moekit_device_close(options.device);
}

int run_cache_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(cache_of_every_size_matches_the_reference),
        TEST(cache_holds_layers_of_several_formats),
        TEST(cache_takes_the_optional_parts),
        TEST(cache_follows_decoding_and_outlasts_a_prompt),
        TEST(cache_with_a_fixed_placement_repeats_its_bits),
        TEST(cache_tells_a_rule_what_is_resident),
        TEST(cache_makes_a_token_with_a_wrong_id_nan),
        TEST(cache_leaves_training_to_the_cpu),
        TEST(cache_refuses_what_it_cannot_do),
    };
    return cmocka_run_group_tests_name("device cache", tests, NULL, NULL);
}
