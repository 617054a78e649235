/* Packed files, which hold a model's experts as moekit computes on them. A layer maps one instead
 * of packing, or with a cache reads its misses from one. See `packed` in moekit_options. */
#ifndef MOEKIT_PACKED_H
#define MOEKIT_PACKED_H

#include <moekit/model.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Is called on the caller's thread, with the bytes of experts that are done and their total. */
typedef void moekit_pack_progress(void *context, int64_t done, int64_t total);

typedef struct moekit_pack_options {
    size_t size;
    moekit_quantize quantize;
    moekit_codebooks codebooks; /* automatic means indices */
    int64_t threads;            /* 0 is one for each available CPU */
    /* An importance matrix in either of llama.cpp's formats, or NULL. It needs int4. */
    const char *imatrix;
    moekit_pack_progress *progress; /* may be NULL */
    void *context;
} moekit_pack_options;

static inline moekit_pack_options moekit_default_pack_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_pack_options);
}

typedef struct moekit_pack_report {
    size_t size;
    int64_t bytes; /* of the file */
    int64_t matrices;
    int64_t resumed;      /* matrices that an earlier, unfinished run had written */
    int64_t uncalibrated; /* quantised matrices for which the importance matrix has no data */
    bool is_beside_model; /* its folder and its name let the model find it */
    char padding[7];
} moekit_pack_report;

static inline moekit_pack_report moekit_default_pack_report(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_pack_report);
}

/* Writes the routed and shared experts of all layers to `path`, holding one matrix for each thread
 * at a time. The file appears whole or not at all, and replaces only another packed file.
 *
 * The work goes to `path` with ".partial" added. That stays if the call is interrupted or the
 * process is killed, and the same call then goes on from it. `options` and `report` may be NULL. */
MOEKIT_API moekit_status moekit_model_pack(moekit_model *model, const char *path,
                                           const moekit_pack_options *options,
                                           moekit_pack_report *report, moekit_error *error);

typedef struct moekit_packed_info {
    size_t size;
    char path[4096]; /* empty if there is no packed file */
    moekit_quantize quantize;
    moekit_codebooks codebooks; /* automatic if the model has no codebook type */
    bool calibrated;            /* it was quantised with an importance matrix */
    char padding[7];
} moekit_packed_info;

static inline moekit_packed_info moekit_default_packed_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_packed_info);
}

/* Tells which packed file the model's layers get with these options, which may be NULL. It reads
 * only headers, and refuses those that a layer would refuse. */
MOEKIT_API moekit_status moekit_model_find_packed(const moekit_model *model,
                                                  const moekit_options *options,
                                                  moekit_packed_info *info, moekit_error *error);

/* The same for an engine that reads the model itself. `weights` is the path of any of the model's
 * files of weights, or NULL to look nowhere. Give the result to moekit_layer_create() as `packed`,
 * with the layer's number as the spec's `index`. List the spec's `mappings` too, or each matrix is
 * read once to show that the packed file is not stale. */
MOEKIT_API moekit_status moekit_find_packed(const char *weights, const moekit_options *options,
                                            moekit_packed_info *info, moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
