/* Reads a source row by row, holding only a small part of a large file at a time. */
#ifndef MK_STORE_READER_H
#define MK_STORE_READER_H

#include "os/file_window.h"
#include "store/source.h"

struct mk_reader {
    struct mk_layout layout; /* of `row`: as stored, or as quantised at load */
    struct mk_row row;       /* the row last read; zero past its end */
    int32_t *groups;         /* each column's group, or NULL if groups are contiguous */
    int32_t *places;         /* with `groups`: each column's index within its group */
    float factor;            /* multiplies every weight, as the layout's unit does too */
    float *bias;             /* [rows] or NULL */

    const struct mk_source *source;
    moekit_matrix matrix; /* all its parts except the weights are in memory */
    struct mk_layout stored_layout;
    struct mk_row stored_row;
    int32_t *stored_groups, *group_sizes;
    bool quantizing;
    bool symmetric; /* every zero point is the middle code, whatever is stored */
    float *decoded;
    /* Weights that were quantised with calibration data cannot be made again from the source, so
     * their rows come from the packed file. */
    uint8_t *calibrated_run;
    struct mk_packed calibrated;
    struct mk_shape shape; /* of the weights' view */
    struct mk_file_window *window, own_window;
    int64_t begin, end; /* the range of the file that holds the weights */
    void *memory;
};

/* Close the reader whether this succeeds or not. */
moekit_status mk_reader_open(struct mk_reader *reader, const struct mk_source *source,
                             moekit_quantize quantize, moekit_error *error);

/* The same, but it reads through the caller's window. */
moekit_status mk_reader_open_through(struct mk_reader *reader, const struct mk_source *source,
                                     moekit_quantize quantize, struct mk_file_window *window,
                                     moekit_error *error);

/* Finds a row's bytes as they are stored. They last until the next row is read. */
moekit_status mk_reader_find_row(struct mk_reader *reader, int64_t row, const uint8_t **stored,
                                 moekit_error *error);

/* The same for `count` neighbouring rows of GGUF blocks, which lie a row stride apart. */
moekit_status mk_reader_find_rows(struct mk_reader *reader, int64_t row, int64_t count,
                                  const uint8_t **stored, moekit_error *error);

moekit_status mk_reader_split(struct mk_reader *reader, int64_t row, moekit_error *error);

/* Decodes one row to floats, with the factor applied. */
moekit_status mk_reader_decode(struct mk_reader *reader, int64_t row, float *weights,
                               moekit_error *error);

void mk_reader_close(struct mk_reader *reader);

/* Decodes all of a source's weights to values[rows, columns]. */
moekit_status mk_read_floats(const struct mk_source *source, float *values, moekit_error *error);

/* The same for I32 or I64 values, which must lie from `least` to `most`. */
moekit_status mk_read_indices(const struct mk_source *source, int32_t least, int32_t most,
                              int32_t *indices, moekit_error *error);

#endif
