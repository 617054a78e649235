/* A packed file while it is being written: PATH.partial, which outlives a killed process. */
#ifndef MK_PACKER_DRAFT_H
#define MK_PACKER_DRAFT_H

#include "os/atomic_file.h"
#include "os/file.h"

struct mk_draft {
    struct mk_atomic_file output;
    char path[2 * MK_PATH_MAX + 16];
    /* Its path is NULL until this process holds the draft's lock. Its descriptor also writes. */
    struct mk_file file;
    bool resumed; /* it had the same header already */
};

/* Fills a zeroed draft. Refuses an output or a draft that is some other kind of file, and a draft
 * that another process is writing. Close the draft whether this succeeds or not. */
moekit_status mk_draft_open(struct mk_draft *draft, const char *output, moekit_error *error);

/* Keeps what the draft holds if it has this header and size, and otherwise starts it anew. */
moekit_status mk_draft_begin(struct mk_draft *draft, const uint8_t *header, int64_t header_bytes,
                             int64_t bytes, moekit_error *error);

/* Several threads may write at once. */
moekit_status mk_draft_write(const struct mk_draft *draft, int64_t offset, int64_t bytes,
                             const void *data, moekit_error *error);

/* Puts it on the disk, renames it to the output and closes it. */
moekit_status mk_draft_commit(struct mk_draft *draft, moekit_error *error);

/* Removes a draft that is still open, unless it is to be kept. */
void mk_draft_close(struct mk_draft *draft, bool keep);

#endif
