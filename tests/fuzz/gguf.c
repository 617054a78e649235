/* The input is a GGUF file. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_checkpoint(fuzz_write("model.gguf", data, size), fuzz_precision(data, size));
    return 0;
}
