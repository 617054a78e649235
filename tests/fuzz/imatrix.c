/* The input is an importance matrix, in either format. */
#include "packer/imatrix.h"
#include "harness.h"

enum { EXPERTS = 2, COLUMNS = 4 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moekit_error error = {0};
    struct mk_imatrix imatrix = {0};
    const struct mk_tensor *entry = NULL;
    struct mk_imatrix_key key = {1, MOEKIT_UP, false, EXPERTS, COLUMNS};
    float importance[COLUMNS];
    bool measured = false;
    if (fuzz_succeeded(mk_imatrix_open(&imatrix, fuzz_write("imatrix", data, size), &error),
                       &error) &&
        fuzz_succeeded(mk_imatrix_find(&imatrix, key, &entry, &error), &error))
        fuzz_succeeded(mk_imatrix_read(entry, EXPERTS - 1, COLUMNS, importance, &measured, &error),
                       &error);
    mk_imatrix_close(&imatrix);
    return 0;
}
