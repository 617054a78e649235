#ifndef MK_TESTS_DEVICE_SUPPORT_H
#define MK_TESTS_DEVICE_SUPPORT_H

#include "gpu/backend.h"
#include "support.h"
#include <moekit/device.h>

/* The one that the command line names, open for all tests. */
extern moekit_device *device;
extern moekit_device_options device_options;

/* The emulator is slow, so some tests take a sample of their cases there, unless MOEKIT_THOROUGH is
 * set. */
extern bool thorough;

/* No size is a multiple of anything, and the shared expert is wider than the others. */
extern const struct preset odd;

/* By precision: a little above the worst token's error with int8 activations, and f32's. */
extern const double tolerances[2];

moekit_options on_device(moekit_precision precision);
moekit_layer *reference_of(const moekit_layer_spec *spec, moekit_quantize quantize);
bool takes_cuda_backend(const moekit_layer *layer);
moekit_device_info counters(void);
float *forward(const moekit_layer *layer, const float *x, int64_t tokens);

/* Until the test ends. The array lies inside its buffer, with only 4 bytes of alignment. */
moekit_device_array upload(const void *data, int64_t bytes);
void *download(moekit_device_array array, int64_t bytes);

int run_expert_tests(void);
int run_routing_tests(void);
int run_residual_tests(void);
int run_host_tests(void);
int run_cuda_kernel_tests(void);
int run_cache_tests(void);
int run_cache_overlap_tests(void);
int run_cache_fault_tests(void);

#endif
