/* The hashes by which a packed file knows its source and its layout. Files store them, so what goes
 * into each must not change within a version of the file.
 *
 * None covers a matrix's factor, divisor or bias. Hosts differ in which of those they give to
 * moekit, so they always come from the source. */
#ifndef MK_STORE_IDENTITY_H
#define MK_STORE_IDENTITY_H

#include "os/file_window.h"
#include "store/source.h"

/* Covers the shape, the formats and the strides: all that gives the source's bytes their meaning.
 */
uint64_t mk_source_form(const struct mk_source *source);

/* Covers every byte of the weights, the scales, the zero points and the column groups. */
moekit_status mk_source_digest(const struct mk_source *source, struct mk_file_window *window,
                               uint64_t *digest, moekit_error *error);

/* Covers where those bytes lie, and their files' sizes, inodes and times. As in git's index, the
 * same stamp means the same bytes without reading them, and another stamp means nothing. Returns 0,
 * which matches nothing, for weights in memory. */
uint64_t mk_source_stamp(const struct mk_source *source);

/* Covers all that gives a packed matrix's bytes their meaning, except where its parts lie. */
uint64_t mk_layout_identity(const struct mk_packed *packed);

#endif
