#include "device.h"

#include "options/settings.h"
#include "summary.h"

static bool wants_device(const struct arguments *arguments) {
    return arguments->flags[FLAG_DEVICE] && strcmp(arguments->flags[FLAG_DEVICE], "cpu") != 0;
}

static moekit_status read_device(const struct arguments *arguments, moekit_device_options *options,
                                 moekit_error *error) {
    *options = moekit_default_device_options();
    moekit_status status = moekit_parse_device(arguments->flags[FLAG_DEVICE], options, error);
    if (status != MOEKIT_OK) mk_add_context(error, "--device");
    return status;
}

static moekit_status read_cache(const struct arguments *arguments,
                                moekit_device_cache_options *options, moekit_error *error) {
    const char *const *flags = arguments->flags;
    *options = moekit_default_device_cache_options();
    options->fixed = flags[FLAG_FIXED_PLACEMENT];
    MK_TRY(parse_size(arguments, FLAG_DEVICE_CACHE, !options->fixed, &options->memory, error));
    if (!flags[FLAG_UPLOAD_TOKENS]) return MOEKIT_OK;
    return parse_integer(FLAG_UPLOAD_TOKENS, flags[FLAG_UPLOAD_TOKENS], 1, INT32_MAX,
                         &options->upload_tokens, error);
}

moekit_status parse_device_flags(struct arguments *arguments, moekit_error *error) {
    const char *const *flags = arguments->flags;
    bool cached = flags[FLAG_DEVICE_CACHE];
    bool split = cached || flags[FLAG_DEVICE_MEMORY];
    if (!cached && (flags[FLAG_FIXED_PLACEMENT] || flags[FLAG_UPLOAD_TOKENS]))
        return fail_usage(error, "--fixed-placement and --upload-tokens need --device-cache");
    if (cached && flags[FLAG_DEVICE_MEMORY])
        return fail_usage(error, "give either --device-memory or --device-cache");
    if (!wants_device(arguments))
        return split ? fail_usage(error, "--%s needs --device cuda or opencl",
                                  flag_name(cached ? FLAG_DEVICE_CACHE : FLAG_DEVICE_MEMORY))
                     : MOEKIT_OK;
    MK_TRY(read_device(arguments, &(moekit_device_options){0}, error));
    if (arguments->processes->ranks > 1)
        return fail_usage(error, "--device runs in one process, not over MPI ranks");
    if (!mk_suits_devices(arguments->options.precision))
        return fail_usage(error, "--device computes in fine, fast or f32 precision, not in %s",
                          precision_name(arguments->options.precision));
    if (flags[FLAG_REPLAY] || (flags[FLAG_TRACE] && !cached))
        return fail_usage(error, "a trace is of the CPU's cache: use it without --device%s",
                          flags[FLAG_REPLAY] ? "" : ", or with --device-cache");
    if (!split && (flags[FLAG_MEMORY] || flags[FLAG_PROFILE]))
        return fail_usage(error, "with --device, --memory and --profile need --device-memory or "
                                 "--device-cache: without those, no expert is on the host");
    MK_TRY(read_cache(arguments, &(moekit_device_cache_options){0}, error));
    return parse_size(arguments, FLAG_DEVICE_MEMORY, false, &arguments->options.device_memory,
                      error);
}

static moekit_status open_device(struct arguments *arguments, moekit_error *error) {
    moekit_options *options = &arguments->options;
    moekit_device_options device;
    MK_TRY(read_device(arguments, &device, error));
    MK_TRY(moekit_device_open(&device, &options->device, error));
    if (!arguments->flags[FLAG_DEVICE_CACHE]) return MOEKIT_OK;
    moekit_device_cache_options cache;
    MK_TRY(read_cache(arguments, &cache, error));
    return moekit_device_cache_create(options->device, &cache, &options->device_cache, error);
}

moekit_status run_with_device(const struct command *command, struct arguments *arguments,
                              moekit_error *error) {
    moekit_status status = wants_device(arguments) ? open_device(arguments, error) : MOEKIT_OK;
    if (status == MOEKIT_OK) status = command->run(arguments, error);
    moekit_device_cache_free(arguments->options.device_cache);
    moekit_device_close(arguments->options.device);
    return status;
}

void print_device_cache_counters(FILE *file, moekit_device_cache *cache) {
    if (!cache) return;
    moekit_device_cache_counters now = device_cache_counters(cache);
    fprintf(file,
            "device cache: %s for %s of experts; %" PRId64 " hits, %" PRId64
            " misses, of which %" PRId64 " were streamed; %s uploaded\n",
            bytes_text(now.reserved_bytes).text, bytes_text(now.expert_bytes).text, now.hits,
            now.misses, now.streamed, bytes_text(now.bytes_uploaded).text);
}

void print_device_counters(FILE *file, const moekit_device *device) {
    if (!device) return;
    moekit_device_info info = device_info(device);
    fprintf(file,
            "device: %s; %" PRId64 " launches, %" PRId64 " tokens few at a time, %" PRId64
            " in tiles, %" PRId64 " requests left to the CPU\n",
            info.name, info.launches, info.gemv_tokens, info.gemm_tokens, info.cpu_requests);
    int64_t native = info.mma_gemv_tokens + info.mma_gemm_tokens + info.wgmma_tokens;
    fprintf(file,
            "tokens by kernels: gemv %" PRId64 ", mma %" PRId64 ", wgmma %" PRId64
            ", portable %" PRId64 "\n",
            info.mma_gemv_tokens, info.mma_gemm_tokens, info.wgmma_tokens,
            info.gemv_tokens + info.gemm_tokens - native);
}
