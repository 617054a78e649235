#include "options/settings.h"

#include "base/sized.h"
#include "kernels/reference.h"
#include "threads/parallel.h"

const char *const mk_precision_names[] = {"fast", "f32", "bf16", "reference", "fine", NULL};

static moekit_status check_device(const moekit_options *given, moekit_error *error) {
    MK_TRY(mk_check_range("device_memory", given->device_memory, 0, INT64_MAX, error));
    if ((given->device_memory || given->device_cache) && !given->device)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "a budget of device memory needs a device");
    if (given->device_memory && given->device_cache)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "give either device_memory or a device cache");
    if (given->device && given->codebooks == MOEKIT_CODEBOOKS_INDICES)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "with a device, codebooks are expanded and cannot be kept as indices");
    if (given->device && !mk_suits_devices(given->precision))
        return mk_fail(
            error, MOEKIT_ERR_UNSUPPORTED,
            "a device computes in fine, fast or f32 precision; bf16 and reference are the CPU's");
    return MOEKIT_OK;
}

moekit_status mk_settings_init(struct mk_settings *settings, const moekit_options *options,
                               moekit_error *error) {
    MK_TRY(mk_settings_init_with_device(settings, options, error));
    if (!settings->device) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "only layers and residuals run on a device");
}

moekit_status mk_settings_init_with_device(struct mk_settings *settings,
                                           const moekit_options *options, moekit_error *error) {
    moekit_options given = moekit_default_options();
    if (options) MK_TRY(mk_sized_read(&given, sizeof given, options, "options", error));
    MK_TRY(mk_check_range("precision", given.precision, 0, MOEKIT_PRECISION_FINE, error));
    MK_TRY(mk_check_range("quantize", given.quantize, 0, MOEKIT_QUANTIZE_INT4, error));
    MK_TRY(mk_check_range("codebooks", given.codebooks, 0, MOEKIT_CODEBOOKS_EXPANDED, error));
    MK_TRY(mk_check_range("the number of threads", given.threads, 0, MOEKIT_MAX_THREADS, error));
    MK_TRY(check_device(&given, error));
    settings->device = given.device;
    settings->device_memory = given.device_memory;
    settings->device_cache = given.device_cache;
    settings->precision = given.precision;
    settings->quantize = given.quantize;
    settings->indexed = mk_keeps_indices(&given);
    settings->cache = given.cache;
    settings->cluster = given.cluster;
    /* This call also notices if the available CPUs have changed, so it is made either way. */
    settings->threads = mk_default_threads();
    if (given.threads) settings->threads = (int)given.threads;
    MK_TRY(mk_kernels_init(&settings->kernels, given.isa, &settings->isa, error));
    if (given.precision == MOEKIT_PRECISION_REFERENCE)
        settings->kernels.activate = mk_activate_reference;
    return MOEKIT_OK;
}
