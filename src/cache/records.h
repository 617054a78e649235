/* The file format of both profiles and traces: JSON Lines, where the first object is a heading that
 * names the format and its version. */
#ifndef MK_CACHE_RECORDS_H
#define MK_CACHE_RECORDS_H

#include "cache/shape.h"
#include "checkpoint/json.h"
#include <stdio.h>

enum { MK_RECORDS_MOST_BYTES = 1 << 30 }; /* of a file */

typedef moekit_status mk_records_visitor(json_object *record, void *context, moekit_error *error);

/* Visits the records after the heading. A failure names the file and the line. */
moekit_status mk_records_read(const char *path, const char *format, int version,
                              mk_records_visitor *visit, void *context, moekit_error *error);

/* Reads only the heading, and fails unless it names this format, in any version. */
moekit_status mk_records_check_format(const char *path, const char *format, moekit_error *error);

/* Reads a whole number in this range. `name` is its key, for the message. */
moekit_status mk_records_integer(json_object *value, const char *name, int64_t least, int64_t most,
                                 int64_t *integer, moekit_error *error);
moekit_status mk_records_shape(json_object *record, struct mk_layer_shape *shape,
                               moekit_error *error);

/* Writes the heading. */
void mk_records_begin(FILE *stream, const char *format, int version);

/* Writes a layer's keys, and leaves its object open for more. */
void mk_records_begin_shape(FILE *stream, const struct mk_layer_shape *shape);

#endif
