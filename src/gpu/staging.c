#include "gpu/staging.h"

static int64_t bytes_of(const struct mk_argument *argument, int64_t tokens) {
    return argument->given.memory ? argument->bytes * (argument->flow & MK_WHOLE ? 1 : tokens) : 0;
}

static moekit_device_array chunk_of(const struct mk_argument *argument, int64_t first) {
    return mk_array_at(argument->given, argument->flow & MK_WHOLE ? 0 : first * argument->bytes);
}

void mk_arguments_cut(const struct mk_arguments *arguments, int64_t tokens,
                      struct mk_cutter *cutter) {
    for (int i = 0; arguments->on_host && i < arguments->count; i++)
        arguments->list[i].now = mk_cut(cutter, bytes_of(&arguments->list[i], tokens));
}

moekit_status mk_arguments_begin(const struct mk_arguments *arguments, int64_t first,
                                 int64_t tokens, moekit_error *error) {
    for (int i = 0; i < arguments->count; i++) {
        struct mk_argument *argument = &arguments->list[i];
        moekit_device_array chunk = chunk_of(argument, first);
        if (!arguments->on_host) argument->now = chunk;
        else if (chunk.memory && argument->flow & MK_IN)
            MK_TRY(moekit_device_upload(arguments->on.device, arguments->on.stream, argument->now,
                                        mk_host_address(chunk), bytes_of(argument, tokens), error));
    }
    return MOEKIT_OK;
}

moekit_status mk_arguments_end(const struct mk_arguments *arguments, int64_t first, int64_t tokens,
                               moekit_error *error) {
    for (int i = 0; arguments->on_host && i < arguments->count; i++) {
        const struct mk_argument *argument = &arguments->list[i];
        if (argument->given.memory && argument->flow & MK_OUT)
            MK_TRY(moekit_device_download(arguments->on.device, arguments->on.stream,
                                          mk_host_address(chunk_of(argument, first)), argument->now,
                                          bytes_of(argument, tokens), error));
    }
    return mk_submit(arguments->on, error);
}
