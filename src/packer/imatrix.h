/* llama.cpp's importance matrices, in GGUF or in its earlier binary format. For each column of each
 * expert's matrices they give the sum or the mean of the squared inputs over some text. Newer GGUF
 * files have the sum of the inputs too. */
#ifndef MK_PACKER_IMATRIX_H
#define MK_PACKER_IMATRIX_H

#include "checkpoint/json.h"
#include "checkpoint/tensors.h"
#include "format/quantize.h"
#include <moekit/stages.h>

/* Only the list of entries is held in memory. They point into this struct, so it must not move. */
struct mk_imatrix {
    struct mk_file file;
    struct mk_tensors entries; /* named as in the GGUF format, with ".in_sum2" at the end */
    uint64_t checksum;         /* of the whole file */
};

/* Fills a zeroed struct. Close it whether this succeeds or not. */
moekit_status mk_imatrix_open(struct mk_imatrix *imatrix, const char *path, moekit_error *error);
void mk_imatrix_close(struct mk_imatrix *imatrix);

/* One projection of a layer's routed experts, or of its shared expert. */
struct mk_imatrix_key {
    int64_t layer;
    moekit_projection projection;
    bool shared;
    int64_t experts, columns;
};

/* Each is NULL if the file lacks it. It has `sums` only together with `counts`. */
struct mk_imatrix_entry {
    const struct mk_tensor *squares, *sums, *counts;
};

/* Refuses tensors of another size. */
moekit_status mk_imatrix_find(const struct mk_imatrix *imatrix, struct mk_imatrix_key key,
                              struct mk_imatrix_entry *entry, moekit_error *error);

/* Gives one expert's importance; free its `variances`, after a failure too. Without an entry, or if
 * the text never chose the expert, all columns count equally and `measured` is false. */
moekit_status mk_imatrix_read(const struct mk_imatrix_entry *entry, int64_t expert, int64_t columns,
                              struct mk_importance *importance, bool *measured,
                              moekit_error *error);

#endif
