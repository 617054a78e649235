/* The input is config.json, a NUL, the JSON header of model.safetensors, a NUL and its data.
 * Writing the header's length here lets a mutation make the header longer or shorter. */
#include "harness.h"

#include <stdlib.h>

static void write_weights(const uint8_t *data, size_t size) {
    size_t text_bytes = strnlen((const char *)data, size);
    uint64_t header_bytes = text_bytes + (text_bytes < size); /* the NUL becomes padding */
    uint8_t *file = malloc(sizeof header_bytes + size);
    fuzz_require(file != NULL, "memory for a file");
    memcpy(file, &header_bytes, sizeof header_bytes);
    memcpy(file + sizeof header_bytes, data, size);
    /* Without a header's text, the data is the whole file, with a length of its own. */
    size_t skipped = text_bytes == 0 ? sizeof header_bytes + header_bytes : 0;
    fuzz_write("model.safetensors", file + skipped, sizeof header_bytes + size - skipped);
    free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t config_bytes = strnlen((const char *)data, size);
    if (config_bytes == size) return 0;
    write_weights(data + config_bytes + 1, size - config_bytes - 1);
    fuzz_checkpoint(fuzz_write("config.json", data, config_bytes), fuzz_precision(data, size));
    return 0;
}
