/* Takes a matrix's packed form from a packed file, once that has been shown to be whole and to come
 * from the same source. Every failure names the file and the matrix. */
#ifndef MK_STORE_PREPACKED_H
#define MK_STORE_PREPACKED_H

#include "os/file_window.h"
#include "store/packed_file.h"
#include <moekit/stages.h>

/* Links a completed source with its record, if their forms and layouts agree. An `expert` of -1 is
 * the shared one. It reads nothing. */
moekit_status mk_prepacked_bind(struct mk_source *source, struct mk_packed_layer *layer,
                                int64_t expert, moekit_projection projection, moekit_error *error);

/* The functions below need a source that has been bound. */

/* Refuses a record that was made from other bytes than the source has now. It reads the source only
 * if the stamps differ, and only once. */
moekit_status mk_prepacked_check_source(const struct mk_source *source,
                                        struct mk_file_window *window, moekit_error *error);

/* Reads the matrix into `run`, unless it is `mapped` there, checks it, and describes it in
 * `packed`. If the window is direct, `run` must be aligned for direct reads. */
moekit_status mk_prepacked_load(const struct mk_source *source, uint8_t *run, bool mapped,
                                struct mk_file_window *window, struct mk_packed *packed,
                                moekit_error *error);

/* The same without the factor and the bias, and always by an ordinary read. */
moekit_status mk_prepacked_read_weights(const struct mk_source *source, uint8_t *run,
                                        struct mk_packed *packed, moekit_error *error);

#endif
