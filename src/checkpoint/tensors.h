/* The tensors of a checkpoint, by name, whichever container and file they lie in. */
#ifndef MK_CHECKPOINT_TENSORS_H
#define MK_CHECKPOINT_TENSORS_H

#include "os/file.h"
#include <moekit/matrix.h>

enum { MK_KEPT_NDIM = 4, MK_NO_FORMAT = -1 };

struct mk_tensor {
    const char *name;
    const struct mk_file *file;
    int64_t offset, bytes; /* in the file; 0 bytes for a GGUF type of unknown size */
    /* Outermost axis first. No layer uses a tensor with more axes than this holds. */
    int64_t shape[MK_KEPT_NDIM];
    int64_t elements;
    char type[16]; /* as the container names it */
    int format;    /* the type's moekit_format, or MK_NO_FORMAT */
    int ndim;
};

/* A zeroed table is empty. */
struct mk_tensors {
    struct mk_tensor *items;
    int64_t count, capacity;
    int32_t *buckets; /* 2 * capacity of them, each an item's index + 1, or 0 */
};

/* Sets the shape and the number of elements. The tensor must have its name and file already, for
 * messages. */
moekit_status mk_tensor_set_shape(struct mk_tensor *tensor, const int64_t *shape, int ndim,
                                  moekit_error *error);

/* Copies the tensor and its name. This invalidates earlier pointers into the table. */
moekit_status mk_tensors_add(struct mk_tensors *table, const struct mk_tensor *tensor,
                             moekit_error *error);

/* Checks that the tensors from index `first` on do not overlap and lie within their file, which
 * must be the same for all. Their offsets count from `data_start`, and become absolute. */
moekit_status mk_tensors_place(struct mk_tensors *table, int64_t first, int64_t data_start,
                               moekit_error *error);

/* Returns NULL if there is none. */
const struct mk_tensor *mk_tensors_find(const struct mk_tensors *table, const char *name);

void mk_tensors_free(struct mk_tensors *table);

#endif
