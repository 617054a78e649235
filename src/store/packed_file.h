/* A packed file holds a model's experts in the packed layout. This is version 1 of it, which every
 * later release must open.
 *
 * It is a safetensors file. Its metadata has these strings, and a reader ignores any others:
 *
 *     format     "moekit-packed"; the header begins with it
 *     version    "1". Later versions keep this key, `format`, `source` and `quantize`.
 *     source     the name of the model's first file of weights
 *     quantize   "none", "int8" or "int4"
 *     codebooks  "indices", "expanded", or "auto" if the model has no codebook type
 *     imatrix    the importance matrix's checksum in hexadecimal, or "none"
 *     writer     the release that wrote it
 *
 * These are its tensors, with the last two for each MoE layer N:
 *
 *     checksum          U64 [1]: of all bytes before it
 *     layers.N.index    U64 [experts + 1, 3, 13]: an mk_record for each gate, up and down matrix.
 *                       The shared expert is last.
 *     layers.N.experts  U8: a run of bytes for each matrix, in the same order. Each begins at a
 *                       multiple of 4096 in the file, and is a multiple of 4096 long.
 *
 * So every byte is under a checksum, and a layer needs only its own part of the file. */
#ifndef MK_STORE_PACKED_FILE_H
#define MK_STORE_PACKED_FILE_H

#include "store/source.h"
#include <moekit/packed.h>

#define MK_PACKED_SUFFIX ".moekit"
enum { MK_PACKED_VERSION = 1, MK_RUN_ALIGNMENT = 4096, MK_SOURCE_NAME_BYTES = 256 };

/* What the file says of one matrix. An absent matrix has only a seal. */
struct mk_record {
    int64_t offset, bytes; /* of its run, within the layer's tensor of experts */
    struct mk_packed_offsets offsets;
    uint64_t layout, form, digest, stamp; /* see identity.h */
    uint64_t checksum;                    /* of the run */
    uint64_t seal;                        /* see mk_record_seal() */
};

enum { MK_RECORD_WORDS = 13 };
_Static_assert(sizeof(struct mk_record) == MK_RECORD_WORDS * sizeof(uint64_t), "files store it");

/* Returns the checksum of the other fields. It is seeded with the header's checksum plus the
 * record's position in the file, so that a record fits nowhere else. */
uint64_t mk_record_seal(const struct mk_record *record, uint64_t header_checksum, int64_t position);

struct mk_packed_header {
    char source[MK_SOURCE_NAME_BYTES]; /* empty if it could not be read */
    moekit_quantize quantize;
    moekit_codebooks codebooks;
    bool calibrated;
    uint64_t imatrix; /* its checksum, or 0 */
    uint64_t checksum;
};

/* Whether a file begins as a packed file of any version does. */
bool mk_is_packed_file(const struct mk_file *file);

/* After a failure, `header` may still say whose file it is and how it is quantised: a file that is
 * cut short or of a later version tells that much. */
moekit_status mk_packed_header_read(const char *path, struct mk_packed_header *header,
                                    moekit_error *error);

/* One matrix of an open file. */
struct mk_prepacked {
    struct mk_record record;
    const struct mk_packed_layer *layer;
    int32_t expert, projection; /* for messages; the shared expert is -1 */
    /* What the first load finds out, so that later ones need not read the source. */
    _Atomic bool is_current, has_factor;
    _Atomic float factor;
};

/* One layer of an open file. */
struct mk_packed_layer {
    struct mk_file file;
    struct mk_packed_header header;
    int64_t index, experts;
    int64_t start, bytes;      /* of its tensor of experts */
    struct mk_mapping mapping; /* of that tensor, or empty */
    struct mk_prepacked matrices[];
};

/* Reads the header and the layer's records, and checks them against their checksums. */
moekit_status mk_packed_layer_open(const char *path, int64_t index, struct mk_packed_layer **layer,
                                   moekit_error *error);
void mk_packed_layer_free(struct mk_packed_layer *layer);

#endif
