/* Finds a tensor's bytes in the GGUF file that the host is loading, whether or not the host maps
 * it. The plug-in then needs no copy of them: pages of a file can be dropped and read again. */
#ifndef ORIGIN_H
#define ORIGIN_H

#include "host.h"
#include <moekit/base.h>

struct origin {
    const char *path;
    int64_t offset, bytes;
    const uint8_t *data; /* in the plug-in's own mapping of the file; NULL if there is no origin */
    const struct gguf_file *file;
    bool stays; /* a GPU reads it, so its pages are not dropped */
};

/* A list of mapped GGUF files, which must outlive the origins found in it. NULL is empty. */
struct gguf_file;

/* The GGUF files that the process has open now. */
struct gguf_file *gguf_files_open(void);
int64_t gguf_files_bytes(const struct gguf_file *files);

/* Whether the host has mapped any of them, which it does before it allocates buffers. */
bool gguf_files_mapped_by_host(const struct gguf_file *files);

/* Undoes a host's advice that it will read them at random. */
void gguf_files_read_ahead(const struct gguf_file *files);

void gguf_files_close(struct gguf_file *files);

/* Where a file has a tensor of this name whose bytes equal `data`. */
struct origin origin_find(const struct gguf_file *files, const struct ggml_tensor *tensor,
                          const void *data);

/* Refuses an origin whose path no longer leads to its file. */
moekit_status origin_check(const struct origin *origin, moekit_error *error);

/* Takes the tensor's pages out of the process, the host's mapping included. They return if read. */
void origin_release(const struct origin *origin);

#endif
