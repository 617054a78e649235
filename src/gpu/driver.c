#include "gpu/driver.h"

#include <dlfcn.h>

#define KERNEL_NAME(name) #name,
const char *const mk_kernel_names[MK_KERNEL_COUNT] = {MK_GPU_KERNELS(KERNEL_NAME)};

moekit_status mk_load_api(const char *api, const char *library, const char *const *names,
                          int64_t count, void *functions, moekit_error *error) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "no %s driver is installed: %s", api, dlerror());
    for (int64_t i = 0; i < count; i++) {
        void *function = dlsym(handle, names[i]);
        if (!function)
            return mk_fail(error, MOEKIT_ERR_DEVICE, "the %s driver is too old: %s has no %s", api,
                           library, names[i]);
        memcpy((void **)functions + i, &function, sizeof function);
    }
    return MOEKIT_OK;
}
