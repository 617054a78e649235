/* Open files, as each system provides them. os/file.h and os/atomic_file.h are built on these. A
 * descriptor is negative for none, and no child process inherits one. A failure sets errno. */
#ifndef MK_OS_DESCRIPTOR_H
#define MK_OS_DESCRIPTOR_H

#include "os/paths.h"
#include <stdio.h>

/* Opens a file or a folder for reading. It never waits, even for a pipe, and does not keep others
 * from renaming or removing what it opened. */
int mk_open_for_reading(const char *path);
void mk_close(int descriptor);

bool mk_descriptor_info(int descriptor, struct mk_file_info *info);

/* As pread(). Several threads may read at once. */
int64_t mk_read_at(int descriptor, int64_t offset, int64_t bytes, void *out);

enum { MK_DISK_BLOCK = 4096 };

/* Reads without the page cache. `offset`, `bytes` and `out` must be multiples of MK_DISK_BLOCK.
 * Returns how many bytes were read, which is 0 if the file system has no direct reads. */
int64_t mk_read_direct_at(int descriptor, int64_t offset, int64_t bytes, void *out);

/* Maps bytes for reading, or returns NULL. `offset` must be a multiple of MK_MAPPING_UNIT, which is
 * Windows' unit and a multiple of every system's page. */
enum { MK_MAPPING_UNIT = 64 << 10 };
void *mk_map_descriptor(int descriptor, int64_t offset, int64_t bytes);
void mk_unmap_descriptor(void *data, int64_t bytes);

/* Asks the system to start reading any part of a mapping. It is only a hint. */
void mk_mapping_prefetch(const void *data, int64_t bytes);

/* Opens a file for reading and writing. It is created if need be, and keeps what it holds. It can
 * be renamed or removed while it is open. */
int mk_open_for_writing(const char *path);

/* Writes all the bytes or fails. Several threads may write at once. */
bool mk_write_at(int descriptor, int64_t offset, int64_t bytes, const void *from);

/* Cuts the file short, or extends it with zeros. */
bool mk_set_length(int descriptor, int64_t bytes);

/* Puts what was written on the disk. Without this, a power cut after a rename could leave the new
 * name without its bytes. */
bool mk_sync(int descriptor);

/* Locks the file until the descriptor is closed, without waiting. It is false only if another
 * descriptor holds the lock. A lock keeps nobody from reading or writing. */
bool mk_try_lock(int descriptor);

enum mk_opening {
    MK_CREATE_NEW, /* fails with EEXIST if the name is taken */
    MK_OVERWRITE,
    MK_CREATE_SCRATCH, /* as MK_CREATE_NEW, for reading too; it is gone once closed or killed */
};

/* Opens a binary stream for writing. */
FILE *mk_open_stream(const char *path, enum mk_opening opening);

/* Whether `path` is the file, pipe or device that standard output goes to. */
bool mk_is_standard_output(const char *path);

/* Opens another stream to standard output, which can be closed by itself. */
FILE *mk_open_standard_output(void);

/* Flushes the stream, and then does as mk_sync(). */
bool mk_sync_stream(FILE *stream);

/* As flockfile(): keeps other threads from the stream for several calls. */
void mk_lock_stream(FILE *stream);
void mk_unlock_stream(FILE *stream);

/* Creates the file if need be, and waits until no other process or thread holds it. If the file
 * system has no locks, it does not wait. Unlocking removes the file. */
int mk_lock_path(const char *path);
void mk_unlock_path(const char *path, int descriptor);

#endif
