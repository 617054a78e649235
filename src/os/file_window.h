/* A buffer that holds a range of a file and reads ahead. A zeroed one is ready for use. */
#ifndef MK_OS_FILE_WINDOW_H
#define MK_OS_FILE_WINDOW_H

#include "os/file.h"
#include "os/page_pool.h"

struct mk_file_window {
    struct mk_page_pool *pool; /* for its buffer and those of its readers; NULL for malloc() */
    bool direct;               /* use large reads that bypass the page cache; needs a pool */
    int64_t bytes_read;

    const struct mk_file *file; /* set it to NULL to discard the contents */
    int64_t begin, end;
    uint8_t *data;
    int64_t capacity;
};

/* Points `view` at `bytes` of the file, until the next call. Reads ahead, but not past `limit`. */
moekit_status mk_file_window_view(struct mk_file_window *window, const struct mk_file *file,
                                  int64_t offset, int64_t bytes, int64_t limit,
                                  const uint8_t **view, moekit_error *error);

/* Copies any number of bytes, a buffer at a time. */
moekit_status mk_file_window_copy(struct mk_file_window *window, const struct mk_file *file,
                                  int64_t offset, int64_t bytes, uint8_t *out, moekit_error *error);

void mk_file_window_free(struct mk_file_window *window);

#endif
