/* usage: test_device opencl|cuda [PATTERN] */
#include "device_support.h"
#include <stdio.h>

int main(int argc, char **argv) {
    setenv("MOEKIT_CUDA_ENABLE", "wgmma", 0);
    device_options = moekit_default_device_options();
    if (moekit_parse_device(argc > 1 ? argv[1] : "opencl", &device_options, &failure) ||
        moekit_device_open(&device_options, &device, &failure)) {
        fprintf(stderr, "%s\n", failure.message);
        return 1;
    }
    thorough = !strstr(counters().name, "emulated") || getenv("MOEKIT_THOROUGH");
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    int failed = run_expert_tests() + run_routing_tests() + run_residual_tests() +
                 run_host_tests() + run_cuda_kernel_tests() + run_cache_tests() +
                 run_cache_overlap_tests() + run_cache_fault_tests();
    int64_t held = counters().held_bytes;
    if (held) fprintf(stderr, "%" PRId64 " bytes of device memory were never freed\n", held);
    moekit_device_close(device);
    return failed || held;
}
