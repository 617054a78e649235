/* The calls that moekit makes of CUDA's driver. No kernel runs, so no result is looked at. */
#include "mock.h"
#include "support.h"
#include <cuda.h>
#include <moekit/device.h>

enum { HIDDEN = 64, TOKENS = 20, BYTES = TOKENS * HIDDEN * 4 };

static const struct preset small = {
    .hidden = HIDDEN, .intermediate_size = 32, .experts = 3, .top_k = 2};

struct session {
    moekit_options options;
    moekit_layer *layer;
    moekit_workspace *workspace;
    moekit_device_call call;
};

static moekit_status open_session(struct session *s, const moekit_layer_spec *spec,
                                  int64_t budget) {
    *s = (struct session){options_with(MOEKIT_PRECISION_FAST, 1, NULL),
                          .call = {sizeof s->call, .stream = s, .tokens = 1}};
    s->options.device_memory = budget;
    moekit_device_options options = moekit_default_device_options();
    MK_TRY(moekit_device_open(&options, &s->options.device, &failure));
    MK_TRY(moekit_layer_create(spec, &s->options, &s->layer, &failure));
    MK_TRY(moekit_workspace_create(&s->workspace, &failure));
    MK_TRY(moekit_device_allocate(s->options.device, BYTES, &s->call.x, &failure));
    s->call.y = s->call.x;
    return MOEKIT_OK;
}

static void close_session(struct session *s) {
    mock.failing_call = 0;
    mock.capturing = false;
    moekit_device_free(s->options.device, s->call.x, BYTES);
    moekit_device_close(s->options.device);
    moekit_layer_free(s->layer);
    moekit_workspace_free(s->workspace);
    assert_int_equal(
        mock.buffers | mock.modules | mock.contexts | mock.depth | mock.mode | mock.mistakes, 0);
}

static moekit_status step(const struct session *s) {
    return moekit_device_forward(s->layer, s->workspace, &s->call, &failure);
}

static void a_warm_step_can_be_captured(void **state) {
    struct session s;
    OK(open_session(&s, &weights_of(&small, "Q4_0")->spec, 0));
    mock.capturing = true;
    REFUSED(step(&s), "cannot capture loading the layer");
    mock.capturing = false;
    OK(step(&s));
    mock.capturing = true;
    mock.launches = mock.uncapturable = 0;
    OK(step(&s));
    assert_int_equal(mock.launches, 5);
    assert_int_equal(mock.uncapturable, 0);
    assert_ptr_equal(mock.stream, &s);

    s.call.tokens = TOKENS;
    REFUSED(step(&s), "workspace must grow");
    mock.capturing = false;
    int buffers = mock.buffers;
    OK(step(&s));
    assert_int_equal(mock.buffers, buffers + 1); /* the graph's scratch is still there */
    close_session(&s);
}

static void a_layer_can_be_freed_during_a_capture(void **state) {
    struct session s;
    OK(open_session(&s, &weights_of(&small, "Q4_0")->spec, 0));
    OK(step(&s));
    mock.capturing = true;
    int buffers = mock.buffers;
    moekit_layer_free(s.layer);
    s.layer = NULL;
    assert_true(mock.buffers < buffers);
    close_session(&s);
}

static void a_split_layer_refuses_capture(void **state) {
    struct session s;
    OK(open_session(&s, &weights_of(&small, "Q4_0")->spec, 1));
    OK(step(&s));
    mock.capturing = true;
    REFUSED(step(&s), "left to the CPU");
    close_session(&s);
}

static void every_failure_is_reported_and_survived(void **state) {
    const moekit_layer_spec *spec = &weights_of(&small, "Q4_0")->spec;
    float *x = random_floats((int64_t)TOKENS * HIDDEN, 1);
    int failures = 0;
    for (bool failed = true; failed; failures += failed) {
        bool memory = failures % 2;
        mock =
            (struct mock){.failing_call = failures + 1,
                          .failure = memory ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_LAUNCH_FAILED};
        struct session s;
        moekit_status opened = open_session(&s, spec, 1); /* the ids stay 0, which the CPU takes */
        moekit_status status =
            opened ? opened : moekit_forward(s.layer, s.workspace, x, NULL, TOKENS, x, &failure);
        failed = mock.calls >= mock.failing_call;
        assert_int_equal(status, !failed  ? MOEKIT_OK
                                 : memory ? MOEKIT_ERR_MEMORY
                                          : MOEKIT_ERR_DEVICE);
        if (failed) REFUSED(status, "failed: planted");
        mock.failing_call = 0;
        if (opened == MOEKIT_OK) OK(step(&s));
        close_session(&s);
    }
    assert_true(failures > 50);
}

static void devices_are_counted_and_named(void **state) {
    moekit_device_options options = moekit_default_device_options();
    moekit_device *device = NULL;
    OK(moekit_parse_device("cuda:2", &options, &failure));
    REFUSED(moekit_device_open(&options, &device, &failure), "this machine has 2");
    options.index = 1;
    OK(moekit_device_open(&options, &device, &failure));
    moekit_device_info info = moekit_default_device_info();
    moekit_device_describe(device, &info);
    moekit_device_close(device);
    assert_string_equal(info.name, "second");
    assert_int_equal(info.memory, (int64_t)80 << 30);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_warm_step_can_be_captured), TEST(a_layer_can_be_freed_during_a_capture),
        TEST(a_split_layer_refuses_capture), TEST(every_failure_is_reported_and_survived),
        TEST(devices_are_counted_and_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
