/* NumPy's .npy files. */
#ifndef MK_CHECKPOINT_NPY_H
#define MK_CHECKPOINT_NPY_H

#include "base/error.h"

enum { MK_NPY_MAX_NDIM = 32, MK_NPY_HEADER_BYTES = 1024 };

enum mk_npy_kind { MK_NPY_FLOAT32, MK_NPY_INT32 };

/* The array is row-major and in the machine's byte order. */
struct mk_npy {
    enum mk_npy_kind kind;
    int ndim;
    int64_t shape[MK_NPY_MAX_NDIM];
    int64_t count; /* of elements */
    void *data;    /* from malloc; not NULL after a read, even with no elements */
};

/* Converts any float type to MK_NPY_FLOAT32, or any integer type to MK_NPY_INT32. */
moekit_status mk_npy_read(const char *path, enum mk_npy_kind kind, struct mk_npy *array,
                          moekit_error *error);

/* Writes what precedes the array's data in its file, and returns the length. */
size_t mk_npy_header(const struct mk_npy *array, char header[MK_NPY_HEADER_BYTES]);

#endif
