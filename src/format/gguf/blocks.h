/* GGUF's block types. Each split function names its block's fields in order: `h` is a half and
 * `[n]` is n bytes. The formats are ggml's. */
#ifndef MK_FORMAT_GGUF_BLOCKS_H
#define MK_FORMAT_GGUF_BLOCKS_H

#include "format/format.h"

#define MK_BLOCK_FORMAT(text, weights, bytes, function, ...)                                       \
    {                                                                                              \
        .name = (text), .storage = MK_BLOCKS, .layout = {__VA_ARGS__}, .block_weights = (weights), \
        .block_bytes = (bytes), .split = (function)                                                \
    }

extern const struct mk_format mk_q4_0, mk_q4_1, mk_q5_0, mk_q5_1, mk_q8_0;
extern const struct mk_format mk_q2_k, mk_q3_k, mk_q4_k, mk_q5_k, mk_q6_k;
extern const struct mk_format mk_iq4_nl, mk_iq4_xs, mk_mxfp4, mk_nvfp4;
extern const struct mk_format mk_iq1_s, mk_iq1_m, mk_iq2_xxs, mk_iq2_xs, mk_iq2_s;
extern const struct mk_format mk_iq3_xxs, mk_iq3_s;

#endif
