/* A device cache under failing drivers, short memory and concurrent callers. */
#include "cached_model.h"
#include "gpu/cache/cache.h"

/* The device's driver, with one call that fails. A failed upload has written half of its bytes. */
static const struct mk_driver *real;
static atomic_int calls_to_failure;

static bool fails_now(void) { return --calls_to_failure == 0; }

static moekit_status upload_or_fail(void *state, void *stream, moekit_device_array to,
                                    const void *from, int64_t bytes, moekit_error *error) {
    if (!fails_now()) return real->upload(state, stream, to, from, bytes, error);
    MK_TRY(real->upload(state, stream, to, from, bytes / 2, error));
    return mk_fail(error, MOEKIT_ERR_DEVICE, "planted");
}

#define OR_FAIL(status, call) (fails_now() ? mk_fail(error, status, "planted") : real->call)

static moekit_status launch_or_fail(void *state, void *stream, const struct mk_launch *launch,
                                    moekit_error *error) {
    return OR_FAIL(MOEKIT_ERR_DEVICE, launch(state, stream, launch, error));
}

static moekit_status allocate_or_fail(void *state, int64_t bytes, void **memory,
                                      moekit_error *error) {
    return OR_FAIL(MOEKIT_ERR_MEMORY, allocate(state, bytes, memory, error));
}

static moekit_status open_lane_or_fail(void *state, int64_t bytes, struct mk_lane *lane,
                                       moekit_error *error) {
    return OR_FAIL(MOEKIT_ERR_DEVICE, open_lane(state, bytes, lane, error));
}

static void restore_device(void *saved) {
    device->driver = real;
    device->memory_limit = *(const int64_t *)saved;
}

/* Call it first, so that the device is restored after the test's layers have gone. */
static void tamper_with_device(void) {
    static struct mk_driver failing;
    int64_t *limit = at_end(TAKE(int64_t, 1), restore_device);
    *limit = device->memory_limit;
    real = device->driver;
    failing = *real;
    failing.upload = upload_or_fail;
    failing.launch = launch_or_fail;
    failing.allocate = allocate_or_fail;
    failing.open_lane = open_lane_or_fail;
    calls_to_failure = 0;
    device->driver = &failing;
}

/* A call either gives the right result or says what failed. */
static void try_tokens(const struct cached_model *model, int64_t tokens, int *failures) {
    float *y = TAKE(float, tokens *CACHED_HIDDEN);
    if (moekit_forward(model->layers[0], workspace, model->x, NULL, tokens, y, &failure)) {
        assert_non_null(strstr(failure.message, "planted"));
        ++*failures;
    } else {
        check_rows("despite a failure", y, model->want[0], tokens, CACHED_HIDDEN,
                   tolerances[model->precision]);
    }
    OK(moekit_layer_wait(model->layers[0], &failure));
}

static void faults_leave_the_cache_whole(void **state) {
    tamper_with_device();
    for (int fixed = 0; fixed < 2; fixed++) {
        struct cached_model model =
            cached_model_with(6, (moekit_device_cache_options){.upload_tokens = 6, .fixed = fixed});
        int failures = 0;
        bool reached = true;
        for (int call = 1; reached; call += thorough ? 1 + fixed : 5 + 2 * fixed) {
            give_slots(&model, 6);
            calls_to_failure = call;
            try_tokens(&model, PROMPT, &failures);
            for (int step = 0; step < 2; step++) try_tokens(&model, 1, &failures);
            reached = atomic_exchange(&calls_to_failure, 0) <= 0;

            int more = 0;
            try_tokens(&model, PROMPT, &more);
            assert_int_equal(more, 0);
            const struct mk_slots *slots = &model.layers[0]->offloaded->member->pool->slots;
            assert_int_equal(slots->free_count +
                                 __builtin_popcount(cached_experts(model.layers[0])),
                             slots->count);
        }
        assert_true(failures > 0);
        assert_true(cache_counters(&model).failed_uploads > 0);
    }
}

static void faults_of_memory_shrink_the_cache(void **state) {
    tamper_with_device();
    struct cached_model model = cached_model_with(16, (moekit_device_cache_options){0});
    check_tokens(&model, 0, 1);
    moekit_device_cache_counters whole = cache_counters(&model);
    assert_int_equal(whole.resident_bytes, whole.expert_bytes);

    /* A longer call needs more scratch space, and there is none unless the cache makes way. */
    device->memory_limit = device->held_bytes;
    check_tokens(&model, 0, 4);
    moekit_device_cache_counters shrunk = cache_counters(&model);
    assert_true(shrunk.shrinks > 0);
    assert_in_range(shrunk.reserved_bytes, 1, whole.reserved_bytes - 1);

    enum { TOO_MANY = 4000 };
    float *x = random_floats((int64_t)TOO_MANY * CACHED_HIDDEN, 1);
    REFUSED(moekit_forward(model.layers[0], workspace, x, NULL, TOO_MANY, x, &failure),
            "out of device memory: scratch space");
    check_tokens(&model, 0, 4);

    /* An automatic budget leaves some of what is free. */
    OK(moekit_device_cache_resize(model.cache, 0, &failure));
    int64_t left = device->memory_limit - device->held_bytes;
    check_tokens(&model, 0, 4);
    assert_in_range(cache_counters(&model).budget, left / 2, left * 7 / 8);
}

static void faults_of_memory_fail_a_fixed_placement(void **state) {
    tamper_with_device();
    struct cached_model model = cached_model_with(16, (moekit_device_cache_options){.fixed = true});
    check_tokens(&model, 0, 1);
    device->memory_limit = device->held_bytes - 1;
    give_slots(&model, 16);
    float y[CACHED_HIDDEN];
    REFUSED(moekit_forward(model.layers[0], workspace, model.x, NULL, 1, y, &failure),
            "out of device memory: the expert cache");
    give_slots(&model, 8);
    check_tokens(&model, 0, 1);
}

enum { ROUNDS = 6 };

struct caller {
    const struct cached_model *model;
    int number;
    moekit_status status;
    moekit_error error;
    float y[ROUNDS][PROMPT * CACHED_HIDDEN];
};

static int64_t tokens_of(const struct caller *caller, int round) {
    return (caller->number + round) % 3 ? 2 : PROMPT;
}

static void *call_in_turn(void *object) {
    struct caller *c = object;
    moekit_workspace *own = NULL;
    c->status = moekit_workspace_create(&own, &c->error);
    for (int round = 0; round < ROUNDS && c->status == MOEKIT_OK; round++)
        c->status = moekit_forward(c->model->layers[round % CACHED_LAYERS], own, c->model->x, NULL,
                                   tokens_of(c, round), c->y[round], &c->error);
    moekit_workspace_free(own);
    return NULL;
}

/* The host has room for one expert, so all three tiers are in use. */
static void faults_do_not_come_from_concurrent_callers(void **state) {
    enum { THREADS = 3 };
    moekit_options options = on_device(MOEKIT_PRECISION_FAST);
    moekit_cache_options small = {sizeof small, .memory = 20 << 10};
    OK(moekit_cache_create(&small, &options.cache, &failure));
    struct cached_model model =
        cached_model_of("Q8_0", "Q8_0", options, (moekit_device_cache_options){.upload_tokens = 6});
    moekit_cache_free(options.cache);
    const moekit_layer_spec *guests = &weights_of(&odd, "F16")->spec;
    moekit_options guest_options = on_device(MOEKIT_PRECISION_FAST);
    guest_options.device_cache = model.cache;
    struct caller *callers = TAKE(struct caller, THREADS);
    for (int64_t slots = 1; slots <= 16; slots += thorough ? 1 : 5) {
        pthread_t threads[THREADS];
        give_slots(&model, slots);
        for (int i = 0; i < THREADS; i++) {
            callers[i] = (struct caller){&model, .number = i};
            assert_int_equal(pthread_create(&threads[i], NULL, call_in_turn, &callers[i]), 0);
        }
        /* A layer that joins and a new budget both empty the cache under the callers. */
        moekit_layer *guest = NULL;
        OK(moekit_layer_create(guests, &guest_options, &guest, &failure));
        moekit_layer_free(guest);
        give_slots(&model, slots);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        for (const struct caller *c = callers; c < callers + THREADS; c++) {
            if (c->status != MOEKIT_OK) STOP("%s", c->error.message);
            for (int round = 0; round < ROUNDS; round++)
                check_rows("concurrent", c->y[round], model.want[round % CACHED_LAYERS],
                           tokens_of(c, round), CACHED_HIDDEN, tolerances[model.precision]);
        }
    }
    assert_true(cache_counters(&model).hits > 0 && cache_counters(&model).streamed > 0);
}

int run_cache_fault_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(faults_leave_the_cache_whole),
        TEST(faults_of_memory_shrink_the_cache),
        TEST(faults_of_memory_fail_a_fixed_placement),
        TEST(faults_do_not_come_from_concurrent_callers),
    };
    return cmocka_run_group_tests_name("device cache faults", tests, NULL, NULL);
}
