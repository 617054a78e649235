/* The calls that moekit makes of CUDA's driver, and the self-check, on the mock. */
#include "emulator/emulator.h"
#include "emulator/mock.h"
#include "gpu/cuda_api.h"
#include "support.h"
#include <moekit/device.h>
#include <stdio.h>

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
    assert_int_equal(mock.buffers | mock.modules | mock.contexts | mock.pushes | mock.relaxed |
                         mock.mistakes,
                     0);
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
    assert_int_equal(mock.launches, 3);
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

static moekit_status open_and_run(struct session *s, const moekit_layer_spec *spec, float *x) {
    MK_TRY(open_session(s, spec, 30000)); /* one expert is on the device, and the CPU has two */
    return moekit_forward(s->layer, s->workspace, x, NULL, TOKENS, x, &failure);
}

/* The self-check makes hundreds of the same calls as a layer does, so it gets only a sample. */
static void every_failure_is_reported_and_survived(void **state) {
    const moekit_layer_spec *spec = &weights_of(&small, "Q4_0")->spec;
    float *x = random_floats((int64_t)TOKENS * HIDDEN, 1);
    struct session s;
    mock = (struct mock){.failing_call = INT32_MAX};
    OK(open_session(&s, spec, 0));
    int opening_calls = mock.calls;
    close_session(&s);
    int call = 1;
    for (bool failed = true; failed; call += call < 20 || call > opening_calls - 40 ? 1 : 37) {
        bool memory = call % 2;
        mock = (struct mock){.failing_call = call,
                             .failure = memory ? MK_CUDA_ERROR_OUT_OF_MEMORY : MOCK_LAUNCH_FAILED};
        moekit_status status = open_and_run(&s, spec, x);
        failed = mock.calls >= call;
        assert_int_equal(status, !failed  ? MOEKIT_OK
                                 : memory ? MOEKIT_ERR_MEMORY
                                          : MOEKIT_ERR_DEVICE);
        if (failed) REFUSED(status, "failed: planted");
        mock.failing_call = 0;
        if (s.call.y.memory) OK(step(&s));
        close_session(&s);
    }
    assert_true(call > opening_calls + 25);
}

static moekit_status open_and_close(void) {
    moekit_device_options options = moekit_default_device_options();
    moekit_device *device = NULL;
    moekit_status status = moekit_device_open(&options, &device, &failure);
    moekit_device_close(device);
    return status;
}

/* Each of these is needed, the emulator shows it, and the self-check names the way out. */
static void a_missing_wait_fails_the_self_check(void **state) {
    static const char *const faults[][2] = {
        {"wait_for_previous_kernel", "gemv"},
        {"block_barrier", "gemv"},
        {"wait_for_copies", "mma"},

        {"the loader's mbarrier_wait", "wgmma"},
        {"async_proxy_fence", "wgmma"},
        {"wgmma_fence", "wgmma"},
        {"wgmma_wait<0>", "wgmma"},
        {"wgmma_wait<1>", "wgmma"},
    };
    for (int i = 0; i < MK_COUNT(faults); i++) {
        char advice[64];
        snprintf(advice, sizeof advice, "set MOEKIT_CUDA_DISABLE=%s ", faults[i][1]);
        emulator_leave_out(faults[i][0]);
        moekit_status status = open_and_close();
        emulator_leave_out(NULL);
        if (status == MOEKIT_OK) STOP("nothing failed without %s", faults[i][0]);
        REFUSED(status, advice);
    }
    emulator_leave_out("wgmma_fence");
    setenv("MOEKIT_CUDA_DISABLE", "wgmma", 1);
    OK(open_and_close());
    unsetenv("MOEKIT_CUDA_DISABLE");
    unsetenv("MOEKIT_CUDA_ENABLE"); /* it is off by default, too */
    OK(open_and_close());
    setenv("MOEKIT_CUDA_ENABLE", "wgmma", 1);
    emulator_leave_out(NULL);
    setenv("MOEKIT_CUDA_DISABLE", "gemv,wmma", 1);
    REFUSED(open_and_close(), "takes a list of");
    unsetenv("MOEKIT_CUDA_DISABLE");
}

static void each_card_takes_the_kernels_that_it_has(void **state) {
    static const struct {
        int capability;
        const char *disabled;
        bool gemv, mma, wgmma;
    } cards[] = {{75, "", false, false, false},    {86, "", true, true, false},
                 {90, "", true, false, true},      {90, "gemv, wgmma", false, true, false},
                 {90, "mma", false, false, false}, {120, "", true, true, false}};
    enum { MANY = 200 };
    float *x = random_floats(MANY * HIDDEN, 1);
    for (int i = 0; i < MK_COUNT(cards); i++) {
        struct session s;
        mock.capability = cards[i].capability;
        setenv("MOEKIT_CUDA_DISABLE", cards[i].disabled, 1);
        OK(open_session(&s, &weights_of(&small, "Q8_0")->spec, 0));
        OK(step(&s));
        OK(moekit_forward(s.layer, s.workspace, x, NULL, MANY, TAKE(float, MANY *HIDDEN),
                          &failure));
        moekit_device_info info = moekit_default_device_info();
        moekit_device_describe(s.options.device, &info);
        close_session(&s);
        assert_int_equal(info.gemv_tokens + info.gemm_tokens, MANY + 1);
        assert_int_equal(info.mma_gemv_tokens, cards[i].gemv);
        assert_int_equal(info.mma_gemm_tokens > 0, cards[i].mma);
        assert_int_equal(info.wgmma_tokens > 0, cards[i].wgmma);
    }
    mock.capability = 0;
    unsetenv("MOEKIT_CUDA_DISABLE");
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
    assert_string_equal(info.name, "the second emulated card");
    assert_int_equal(info.memory, (int64_t)80 << 30);
}

int main(void) {
    setenv("MOEKIT_CUDA_ENABLE", "wgmma", 1);
    const struct CMUnitTest tests[] = {
        TEST(a_warm_step_can_be_captured),         TEST(a_layer_can_be_freed_during_a_capture),
        TEST(a_split_layer_refuses_capture),       TEST(every_failure_is_reported_and_survived),
        TEST(a_missing_wait_fails_the_self_check), TEST(each_card_takes_the_kernels_that_it_has),
        TEST(devices_are_counted_and_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
