/* That a device cache's uploads, device work and CPU work overlap. Each is held in the middle until
 * the others have been seen, so code that did them in turn would wait in vain. */
#include "cached_model.h"
#include <time.h>

enum event { UPLOAD_BEGAN, WAVE_LAUNCHED, CPU_BEGAN, RELEASED, EVENTS };

static struct spy {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int counts[EVENTS];
    bool waited_in_vain;
    const struct mk_backend *real;
    struct mk_backend backend;
} spy;

static void note(enum event event) {
    pthread_mutex_lock(&spy.lock);
    spy.counts[event]++;
    pthread_cond_broadcast(&spy.changed);
    pthread_mutex_unlock(&spy.lock);
}

static void await(enum event event, int count) {
    struct timespec deadline = {time(NULL) + 60, 0};
    pthread_mutex_lock(&spy.lock);
    while (spy.counts[event] < count && !spy.waited_in_vain)
        spy.waited_in_vain |= pthread_cond_timedwait(&spy.changed, &spy.lock, &deadline) != 0;
    pthread_mutex_unlock(&spy.lock);
}

static void spy_on(const moekit_layer *layer) {
    const struct mk_backend *real = layer->offloaded->backend;
    spy = (struct spy){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .real = real,
                       .backend = *real};
    layer->offloaded->backend = &spy.backend;
}

/* The CPU's pass asks whether to stop as it begins, which is where these tests catch it. */
static void compute(const moekit_layer *layer, const float *x, int64_t tokens, const int32_t *ids,
                    moekit_interrupt_check *on_cpu) {
    moekit_set_interrupt_check(on_cpu, NULL);
    moekit_status status = moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, tokens, ids,
                                          x, 2, TAKE(float, tokens *CACHED_HIDDEN), &failure);
    moekit_set_interrupt_check(NULL, NULL);
    OK(status);
}

static moekit_status run_noted(const struct mk_device_pass *pass, moekit_error *error) {
    moekit_status status = spy.real->run(pass, error);
    note(WAVE_LAUNCHED);
    return status;
}

static moekit_status fill_once_released(const moekit_layer *layer, const struct mk_slot_fill *fill,
                                        moekit_error *error) {
    note(UPLOAD_BEGAN);
    await(RELEASED, 1);
    return spy.real->fill_slot(layer, fill, error);
}

static bool cpu_of_a_step(void *context) {
    (void)context;
    await(WAVE_LAUNCHED, 1);
    await(UPLOAD_BEGAN, 1);
    note(CPU_BEGAN);
    return false;
}

static void overlap_in_decoding_and_no_step_waits_for_an_upload(void **state) {
    struct cached_model model = cached_model_with(8, (moekit_device_cache_options){0});
    const moekit_layer *layer = model.layers[0];
    for (int step = 0; step < 8; step++) {
        compute(layer, model.x, 1, (int32_t[]){0, -1}, NULL);
        OK(moekit_layer_wait(layer, &failure));
    }
    spy_on(layer);
    spy.backend.run = run_noted;
    spy.backend.fill_slot = fill_once_released;
    compute(layer, model.x, 1, (int32_t[]){0, 1}, cpu_of_a_step);
    compute(layer, model.x, 1, (int32_t[]){0, 1}, NULL);
    int while_uploading = cached_experts(layer);
    note(RELEASED);
    OK(moekit_layer_wait(layer, &failure));
    assert_false(spy.waited_in_vain);
    assert_true(spy.counts[CPU_BEGAN] > 0);
    assert_int_equal(spy.counts[UPLOAD_BEGAN], 1);
    assert_int_equal(while_uploading, 1);
    assert_int_equal(cached_experts(layer), 3);
}

/* The first wave is the resident experts', and the second is expert 0's. */
static moekit_status run_beside_the_others(const struct mk_device_pass *pass, moekit_error *error) {
    moekit_status status = run_noted(pass, error);
    if (!pass->uncounted) return status;
    await(UPLOAD_BEGAN, 1);
    await(CPU_BEGAN, 1);
    note(RELEASED);
    return status;
}

static moekit_status fill_beside_the_others(const moekit_layer *layer,
                                            const struct mk_slot_fill *fill, moekit_error *error) {
    return (fill->expert == 1 ? fill_once_released : spy.real->fill_slot)(layer, fill, error);
}

static bool cpu_of_a_prompt(void *context) {
    (void)context;
    note(CPU_BEGAN);
    await(RELEASED, 1);
    return false;
}

static void overlap_in_a_prompt(void **state) {
    struct cached_model model =
        cached_model_with(4, (moekit_device_cache_options){.upload_tokens = 4});
    const moekit_layer *layer = model.layers[0];
    OK(moekit_layer_load(layer, &failure));
    int32_t ids[PROMPT * 2];
    for (int64_t t = 0; t < PROMPT; t++) {
        ids[2 * t] = 0;
        ids[2 * t + 1] = t < 12 ? 1 : t < 22 ? 2 : 3;
    }
    spy_on(layer);
    spy.backend.run = run_beside_the_others;
    spy.backend.fill_slot = fill_beside_the_others;
    int64_t left = counters().cpu_requests;
    compute(layer, model.x, PROMPT, ids, cpu_of_a_prompt);
    assert_false(spy.waited_in_vain);
    assert_int_equal(spy.counts[WAVE_LAUNCHED], 4);
    assert_int_equal(counters().cpu_requests - left, 2);
}

int run_cache_overlap_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(overlap_in_decoding_and_no_step_waits_for_an_upload),
        TEST(overlap_in_a_prompt),
    };
    return cmocka_run_group_tests_name("overlap", tests, NULL, NULL);
}
