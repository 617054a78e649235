#include "device.h"

#include "options/settings.h"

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

moekit_status parse_device_flags(struct arguments *arguments, moekit_error *error) {
    const char *budget = arguments->flags[FLAG_DEVICE_MEMORY];
    if (!wants_device(arguments))
        return budget ? fail_usage(error, "--device-memory needs --device cuda or opencl")
                      : MOEKIT_OK;
    MK_TRY(read_device(arguments, &(moekit_device_options){0}, error));
    if (arguments->processes->ranks > 1)
        return fail_usage(error, "--device runs in one process, not over MPI ranks");
    if (!mk_suits_devices(arguments->options.precision))
        return fail_usage(error, "--device computes in fine, fast or f32 precision, not in %s",
                          precision_name(arguments->options.precision));
    const char *const *flags = arguments->flags;
    if (flags[FLAG_TRACE] || flags[FLAG_REPLAY])
        return fail_usage(error, "a trace is of the CPU's cache: use it without --device");
    if (!budget && (flags[FLAG_MEMORY] || flags[FLAG_PROFILE]))
        return fail_usage(error, "with --device, --memory and --profile need --device-memory: "
                                 "without it, no expert is on the host");
    if (!budget) return MOEKIT_OK;
    int64_t *bytes = &arguments->options.device_memory;
    moekit_status status = moekit_parse_memory(budget, bytes, error);
    if (status == MOEKIT_OK && *bytes == 0) status = fail_usage(error, "it has no automatic size");
    if (status != MOEKIT_OK) mk_add_context(error, "--device-memory");
    return status;
}

moekit_status run_with_device(const struct command *command, struct arguments *arguments,
                              moekit_error *error) {
    if (wants_device(arguments)) {
        moekit_device_options options;
        MK_TRY(read_device(arguments, &options, error));
        MK_TRY(moekit_device_open(&options, &arguments->options.device, error));
    }
    moekit_status status = command->run(arguments, error);
    moekit_device_close(arguments->options.device);
    return status;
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
