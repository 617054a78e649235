/* What a config.json says about quantisation. A matrix's layout is recognised by its tensors, so
 * this holds only what their names and shapes cannot tell. */
#ifndef MK_FAMILY_QUANTIZATION_H
#define MK_FAMILY_QUANTIZATION_H

#include "format/zero_points.h"

enum mk_quant_method {
    MK_METHOD_FP8,
    MK_METHOD_MXFP4,
    MK_METHOD_MXFP8,
    MK_METHOD_MODELOPT,
    MK_METHOD_COMPRESSED_TENSORS,
    MK_METHOD_GPTQ,
    MK_METHOD_AWQ,
    MK_METHOD_AUTO_ROUND, /* with GPTQ's tensors; with AWQ's, the method is AWQ */
    MK_METHOD_BITSANDBYTES,
    MK_METHOD_UNSTATED,
};

enum { MK_MAX_GROUP_SIZES = 16 };

/* Sizes are 0 where the config does not state one for all matrices. */
struct mk_quantization {
    enum mk_quant_method method;
    int64_t block_rows, block_columns;       /* of FP8 scales */
    int64_t group_sizes[MK_MAX_GROUP_SIZES]; /* -1 for a whole row, 0 for unstated */
    int group_size_count;
    enum mk_symmetry symmetry; /* of GPTQ's zero points */
    int64_t bits;              /* of integer codes */
    bool asymmetric;           /* zero points must exist */
    bool reordered;            /* each column's group must be listed */
    bool exact_zero_points;    /* GPTQ's zero points are not stored minus one */
};

struct mk_scope;

/* Refuses a method or an option that moekit does not know. */
struct mk_quantization mk_read_quantization(struct mk_scope *scope);

#endif
