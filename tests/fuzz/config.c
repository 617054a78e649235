/* The input is config.json, a NUL and an index. The index chooses among the safetensors files of
 * the folder that MOEKIT_FUZZ_SHARDS names, so that every mutation falls on JSON. */
#include "harness.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void link_shards(void) {
    const char *named = getenv("MOEKIT_FUZZ_SHARDS");
    char shards[PATH_MAX];
    fuzz_require(named && realpath(named, shards), "MOEKIT_FUZZ_SHARDS names a folder");
    const char *link = fuzz_write("shards", "", 0);
    fuzz_require(remove(link) == 0 && symlink(shards, link) == 0, "a link to the shards");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool linked;
    if (!linked) link_shards();
    linked = true;
    size_t config_bytes = strnlen((const char *)data, size);
    if (config_bytes == size) return 0;
    fuzz_write("model.safetensors.index.json", data + config_bytes + 1, size - config_bytes - 1);
    fuzz_checkpoint(fuzz_write("config.json", data, config_bytes),
                    fuzz_precision(data, config_bytes / 2));
    return 0;
}
