/* --device and --device-memory. */
#ifndef MK_CLI_DEVICE_H
#define MK_CLI_DEVICE_H

#include "command.h"
#include <moekit/device.h>
#include <stdio.h>

/* Checks both, and puts the budget in the options. */
moekit_status parse_device_flags(struct arguments *arguments, moekit_error *error);

/* Runs a command with its device, if any, open and in the options. */
moekit_status run_with_device(const struct command *command, struct arguments *arguments,
                              moekit_error *error);

static inline moekit_device_info device_info(const moekit_device *device) {
    moekit_device_info info = moekit_default_device_info();
    moekit_device_describe(device, &info);
    return info;
}

/* Prints nothing for NULL. */
void print_device_counters(FILE *file, const moekit_device *device);

#endif
