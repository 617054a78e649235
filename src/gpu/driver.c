#include "gpu/driver.h"
#include "os/process.h"

#define KERNEL_NAME(name) #name,
#define GEMM_NAMES(name, ...)                                                                      \
    [mk_kernel_mma_small_##name] = "mma_small_" #name,                                             \
    [mk_kernel_mma_large_##name] = "mma_large_" #name, [mk_kernel_wgmma_##name] = "wgmma_" #name,
const char *const mk_kernel_names[MK_KERNEL_COUNT] = {
    MK_GPU_KERNELS(KERNEL_NAME) MK_CUDA_PACK_KERNELS(KERNEL_NAME)
        MK_CUDA_ROUTING_KERNELS(KERNEL_NAME) MK_CUDA_GEMV_KERNELS(KERNEL_NAME)
            MK_CUDA_LAYOUTS(GEMM_NAMES)};

moekit_status mk_load_api(const char *api, const char *library, const char *const *names,
                          int64_t count, void *functions, moekit_error *error) {
    void *handle = mk_library_open(library);
    if (!handle)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "no %s driver is installed: %s", api,
                       mk_library_error());
    for (int64_t i = 0; i < count; i++) {
        void *function = mk_library_symbol(handle, names[i]);
        if (!function)
            return mk_fail(error, MOEKIT_ERR_DEVICE, "the %s driver is too old: %s has no %s", api,
                           library, names[i]);
        memcpy((void **)functions + i, &function, sizeof function);
    }
    return MOEKIT_OK;
}
