/* What the fuzz targets share. Failing to set up, or a broken promise of the API, aborts. */
#ifndef MK_FUZZ_HARNESS_H
#define MK_FUZZ_HARNESS_H

#include <moekit/moekit.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn void fuzz_fail(const char *promise);

static inline void fuzz_require(bool holds, const char *promise) {
    if (!holds) fuzz_fail(promise);
}

/* A failure must come with its status and a message. Returns whether the call succeeded. */
bool fuzz_succeeded(moekit_status status, const moekit_error *error);

/* Replaces a file in a private folder. The path is valid until the next call. */
const char *fuzz_write(const char *name, const void *data, size_t size);

/* Opens the checkpoint and, if that works, describes and runs its last MoE layer. */
void fuzz_checkpoint(const char *path, moekit_precision precision);

/* Inputs choose their own precision, so that a finding can be replayed. */
static inline moekit_precision fuzz_precision(const uint8_t *data, size_t size) {
    return (moekit_precision)(size ? data[size - 1] % (MOEKIT_PRECISION_FINE + 1) : 0);
}

#endif
