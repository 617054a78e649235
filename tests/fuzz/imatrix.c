/* The input is an importance matrix, in either format. */
#include "packer/imatrix.h"
#include "harness.h"
#include <stdlib.h>

enum { EXPERTS = 2, COLUMNS = 4 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moekit_error error = {0};
    struct mk_imatrix imatrix = {0};
    struct mk_imatrix_entry entry;
    struct mk_imatrix_key key = {1, MOEKIT_UP, false, EXPERTS, COLUMNS};
    struct mk_importance importance = {0};
    bool measured = false;
    if (fuzz_succeeded(mk_imatrix_open(&imatrix, fuzz_write("imatrix", data, size), &error),
                       &error) &&
        fuzz_succeeded(mk_imatrix_find(&imatrix, key, &entry, &error), &error))
        fuzz_succeeded(
            mk_imatrix_read(&entry, EXPERTS - 1, COLUMNS, &importance, &measured, &error), &error);
    free(importance.variances);
    mk_imatrix_close(&imatrix);
    return 0;
}
