/* An output that appears whole or not at all: it is written beside its place and renamed into it.
 * A device or a pipe is written directly. */
#ifndef MK_OS_ATOMIC_FILE_H
#define MK_OS_ATOMIC_FILE_H

#include "base/error.h"
#include "os/descriptor.h"
#include <stdio.h>

struct mk_atomic_file {
    const char *name; /* as it was given */
    bool direct, standard_output;
    unsigned permissions;             /* of the file that it replaces, or 0 */
    char path[2 * MK_PATH_MAX];       /* with links followed */
    char unfinished[2 * MK_PATH_MAX]; /* empty unless it exists */
};

/* Finds most of what would make writing fail, and touches nothing. */
moekit_status mk_atomic_file_locate(struct mk_atomic_file *file, const char *name,
                                    moekit_error *error);

/* Returns false, with errno set, for a failure that the stream does not show. */
typedef bool mk_writer(FILE *stream, const void *context);

moekit_status mk_atomic_file_write(struct mk_atomic_file *file, mk_writer *write,
                                   const void *context, moekit_error *error);
moekit_status mk_atomic_file_commit(struct mk_atomic_file *file, moekit_error *error);

/* Safe in a signal handler. */
static inline void mk_atomic_file_discard(const struct mk_atomic_file *file) {
    if (file->unfinished[0]) mk_remove_file(file->unfinished);
}

/* Makes an empty, hidden folder beside `place`. False, with errno set, if it cannot. */
bool mk_make_temporary_folder(const char *place, char folder[MK_PATH_MAX]);

/* Whether this is the name of a temporary file or folder, which a killed process leaves behind. */
bool mk_is_temporary_name(const char *name);

/* Opens a file with no name, to collect what will be written to `file`. It is on the same file
 * system, or in $TMPDIR for a device or a pipe. NULL, with errno set, if it cannot be made. */
FILE *mk_open_spool(const struct mk_atomic_file *file);

/* Makes processes take turns to read and replace one file. The lock is on a hidden file beside it,
 * since a rename would take away a lock on the file itself. Without support for locks in the file
 * system, it does nothing. */
struct mk_file_lock {
    int descriptor; /* negative if nothing is locked */
    char path[2 * MK_PATH_MAX];
};

/* `path` is one from mk_output_path(). */
void mk_file_lock(struct mk_file_lock *lock, const char *path);
void mk_file_unlock(struct mk_file_lock *lock);

/* For an output that is written later, when the working folder may be another: checks the name and
 * gives it in full, for the caller to free. */
moekit_status mk_output_path(const char *name, char **path, moekit_error *error);

/* All the steps, for a single output. */
moekit_status mk_write_file(const char *name, mk_writer *write, const void *context,
                            moekit_error *error);

#endif
