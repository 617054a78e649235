/* The search for OpenCL's devices. The linker routes the loading of the driver to a mock here. */
#include "gpu/opencl_api.h"
#include "support.h"
#include <moekit/device.h>

enum { INVALID_VALUE = -30, PLATFORMS = 3 };

/* What each platform answers when it is asked for a GPU, and for any other type. 0 gives one. */
static struct answers { int gpu, other; } platforms[PLATFORMS];

static int get_platforms(unsigned room, mk_cl_platform *found, unsigned *count) {
    for (*count = 0; *count < PLATFORMS; ++*count)
        found[*count] = (mk_cl_platform)&platforms[*count];
    return 0;
}

static int get_devices(mk_cl_platform platform, uint64_t type, unsigned room, mk_cl_device *found,
                       unsigned *count) {
    const struct answers *answers = (const struct answers *)platform;
    *count = 1; /* a faulty driver may write this too */
    *found = (mk_cl_device)platform;
    return type == MK_CL_DEVICE_TYPE_GPU ? answers->gpu : answers->other;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__wrap_mk_library_open(const char *name) { return platforms; }

void *__wrap_mk_library_symbol(void *library, const char *name) {
    if (!strcmp(name, "clGetPlatformIDs")) return get_platforms;
    if (!strcmp(name, "clGetDeviceIDs")) return get_devices;
    return library == platforms ? abort : NULL;
}
// NOLINTEND(bugprone-reserved-identifier)

/* The refusal of a device past the last one says how many there are. */
static void check_search(const char *phrase) {
    moekit_device_options options = moekit_default_device_options();
    options.kind = MOEKIT_DEVICE_OPENCL;
    options.index = 9;
    moekit_device *device = NULL;
    REFUSED(moekit_device_open(&options, &device, &failure), phrase);
}

static void a_faulty_platform_hides_no_other_device(void **state) {
    platforms[0] = (struct answers){MK_CL_OUT_OF_HOST_MEMORY, MK_CL_OUT_OF_HOST_MEMORY};
    platforms[1] = (struct answers){0, INVALID_VALUE}; /* as Apple's does for accelerators */
    platforms[2] = (struct answers){0, MK_CL_DEVICE_NOT_FOUND};
    check_search("this machine has 2");
}

static void the_fault_is_named_if_the_device_is_missing(void **state) {
    for (int i = 0; i < PLATFORMS; i++)
        platforms[i] = (struct answers){MK_CL_DEVICE_NOT_FOUND, MK_CL_DEVICE_NOT_FOUND};
    platforms[1].gpu = MK_CL_OUT_OF_RESOURCES;
    check_search("this machine has 0, and a platform's clGetDeviceIDs failed with error -5");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_faulty_platform_hides_no_other_device),
        TEST(the_fault_is_named_if_the_device_is_missing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
