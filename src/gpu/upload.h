/* A store's matrices and some small tables, in one buffer on a device. */
#ifndef MK_GPU_UPLOAD_H
#define MK_GPU_UPLOAD_H

#include "gpu/device.h"
#include "store/store.h"

enum { MK_MAX_TABLES = 9 };

struct mk_upload {
    const struct mk_store *store;
    const bool *on_device; /* which of the experts go there, whose matrices come first */
    int64_t experts;
    int64_t first_loaded; /* the store has loaded those from here on */
    struct {
        const void *data; /* may be NULL */
        int64_t bytes;
    } tables[MK_MAX_TABLES];
    int threads;
    const char *what;
};

struct mk_uploaded {
    struct mk_buffer buffer; /* begins with a struct mk_gpu_matrix for each of the store's */
    moekit_device_array tables[MK_MAX_TABLES];
};

/* Refuses a store with a matrix that no kernel can read. */
moekit_status mk_check_uploadable(const struct mk_store *store, moekit_error *error);

/* Copies up to an expert's packed matrices into one block, which begins with their struct
 * mk_gpu_matrix. Returns the block's size. With NULL it only measures, and they need not be packed.
 */
int64_t mk_gather_matrices(const struct mk_weights *weights, int count, uint8_t *block);

void mk_cut_tables(const struct mk_upload *upload, struct mk_cutter *cutter,
                   struct mk_uploaded *uploaded);
moekit_status mk_upload_tables(moekit_device *device, const struct mk_upload *upload,
                               const struct mk_uploaded *uploaded, moekit_error *error);

/* Packs copies of `count` matrices one after another in `pages`, which grow if they must. */
moekit_status mk_pack_copies(const struct mk_weights *stored, int count, struct mk_weights *copies,
                             struct mk_pages *pages, moekit_error *error);

/* The other matrices are packed on the way, and stay unloaded. A failure leaves
 * nothing on the device. */
moekit_status mk_upload(moekit_device *device, const struct mk_upload *upload,
                        struct mk_uploaded *uploaded, moekit_error *error);

#endif
