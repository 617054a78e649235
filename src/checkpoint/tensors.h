/* The tensors of a checkpoint, by name, whichever container and file they lie in. */
#ifndef MK_CHECKPOINT_TENSORS_H
#define MK_CHECKPOINT_TENSORS_H

#include "os/file.h"
#include <moekit/matrix.h>

enum { MK_KEPT_NDIM = 4, MK_NO_FORMAT = -1 };

struct mk_tensor {
    const char *name;
    const struct mk_file *file;
    int64_t offset, bytes;       /* in the file; 0 bytes for a GGUF type of unknown size */
    int64_t shape[MK_KEPT_NDIM]; /* slowest first; no layer uses a tensor of a higher rank */
    int64_t elements;
    char type[16]; /* in the container's own words */
    int format;    /* the moekit_format that the type means by itself, or MK_NO_FORMAT */
    int ndim;
};

/* A zeroed table is empty. */
struct mk_tensors {
    struct mk_tensor *items;
    int64_t count, capacity;
    int32_t *buckets; /* 2 * capacity of them, each an item's index + 1, or 0 */
};

/* Sets the rank, the shape and the number of elements, for a tensor with a name and a file. */
moekit_status mk_tensor_set_shape(struct mk_tensor *tensor, const int64_t *shape, int ndim,
                                  moekit_error *error);

/* Copies the tensor and its name. Earlier pointers into the table go stale. */
moekit_status mk_tensors_add(struct mk_tensors *table, const struct mk_tensor *tensor,
                             moekit_error *error);

/* For the tensors from index `first` on, all of one file, with offsets that count from
 * `data_start`: checks that they lie apart and within the file, and makes the offsets absolute. */
moekit_status mk_tensors_place(struct mk_tensors *table, int64_t first, int64_t data_start,
                               moekit_error *error);

/* NULL if there is none. */
const struct mk_tensor *mk_tensors_find(const struct mk_tensors *table, const char *name);

void mk_tensors_free(struct mk_tensors *table);

#endif
