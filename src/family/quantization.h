/* What a config.json says about quantisation. A matrix's layout is recognised by its tensors, so
 * this holds only what their names and shapes cannot tell. */
#ifndef MK_FAMILY_QUANTIZATION_H
#define MK_FAMILY_QUANTIZATION_H

#include <stdbool.h>
#include <stdint.h>

enum mk_quant_method {
    MK_METHOD_FP8,
    MK_METHOD_MXFP4,
    MK_METHOD_MODELOPT,
    MK_METHOD_COMPRESSED_TENSORS,
    MK_METHOD_GPTQ,
    MK_METHOD_AWQ,
    MK_METHOD_UNSTATED,
};

/* Sizes are 0 where the config does not state one for all matrices. */
struct mk_quantization {
    enum mk_quant_method method;
    int64_t block_rows, block_columns; /* of FP8 scales */
    int64_t group_size;                /* of integer codes; -1 for a whole row */
    int64_t bits;                      /* of compressed-tensors' codes */
    bool asymmetric;                   /* zero points must exist */
    bool reordered;                    /* each column's group must be listed */
    bool exact_zero_points;            /* GPTQ's zero points are not stored minus one */
};

struct mk_scope;

/* Refuses a method or an option that moekit does not know. */
struct mk_quantization mk_read_quantization(struct mk_scope *scope);

#endif
