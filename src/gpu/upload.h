/* A store's matrices and some small tables, in one buffer on a device. */
#ifndef MK_GPU_UPLOAD_H
#define MK_GPU_UPLOAD_H

#include "gpu/device.h"
#include "store/store.h"

enum { MK_MOST_TABLES = 3 };

struct mk_upload {
    const struct mk_store *store;
    const bool *chosen;   /* by matrix; NULL for all */
    int64_t first_loaded; /* the store has loaded those from here on */
    struct {
        const void *data; /* may be NULL */
        int64_t bytes;
    } tables[MK_MOST_TABLES];
    int threads;
    const char *what;
};

struct mk_uploaded {
    struct mk_buffer buffer; /* begins with a struct mk_gpu_matrix for each of the store's */
    moekit_device_array tables[MK_MOST_TABLES];
};

/* The other matrices are packed on the way, and stay unloaded. A failure leaves
 * nothing on the device. */
moekit_status mk_upload(moekit_device *device, const struct mk_upload *upload,
                        struct mk_uploaded *uploaded, moekit_error *error);

#endif
