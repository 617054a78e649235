/* --device, and the flags that share the experts between it and the CPU. */
#ifndef MK_CLI_DEVICE_H
#define MK_CLI_DEVICE_H

#include "command.h"
#include <moekit/device_cache.h>
#include <stdio.h>

/* Checks them, and puts a layer's budget in the options. */
moekit_status parse_device_flags(struct arguments *arguments, moekit_error *error);

/* Runs a command with its device and its device cache, if any, open and in the options. */
moekit_status run_with_device(const struct command *command, struct arguments *arguments,
                              moekit_error *error);

static inline moekit_device_info device_info(const moekit_device *device) {
    moekit_device_info info = moekit_default_device_info();
    moekit_device_describe(device, &info);
    return info;
}

static inline moekit_device_cache_counters device_cache_counters(moekit_device_cache *cache) {
    moekit_device_cache_counters counters = moekit_default_device_cache_counters();
    moekit_device_cache_count(cache, &counters);
    return counters;
}

static inline moekit_options without_device(moekit_options options) {
    options.device = NULL;
    options.device_memory = 0;
    options.device_cache = NULL;
    return options;
}

/* These print nothing for NULL. */
void print_device_cache_counters(FILE *file, moekit_device_cache *cache);
void print_device_counters(FILE *file, const moekit_device *device);

#endif
