/* GGUF's block types, which are ggml's. The comment on each split function lists its block's fields
 * in order: `h` is an f16 and `[n]` is n bytes. */
#ifndef MK_FORMAT_GGUF_BLOCKS_H
#define MK_FORMAT_GGUF_BLOCKS_H

#include "format/format.h"

#define MK_BLOCK_FORMAT(text, weights, bytes, function, ...)                                       \
    {                                                                                              \
        .name = (text), .storage = MK_BLOCKS, .layout = {__VA_ARGS__}, .block_weights = (weights), \
        .block_bytes = (bytes), .split = (function)                                                \
    }

/* X(the format, its definition, its type number in a GGUF file) */
#define MK_GGUF_BLOCKS(X)                                                                          \
    X(MOEKIT_Q4_0, mk_q4_0, 2)                                                                     \
    X(MOEKIT_Q4_1, mk_q4_1, 3)                                                                     \
    X(MOEKIT_Q5_0, mk_q5_0, 6)                                                                     \
    X(MOEKIT_Q5_1, mk_q5_1, 7)                                                                     \
    X(MOEKIT_Q8_0, mk_q8_0, 8)                                                                     \
    X(MOEKIT_Q2_K, mk_q2_k, 10)                                                                    \
    X(MOEKIT_Q3_K, mk_q3_k, 11)                                                                    \
    X(MOEKIT_Q4_K, mk_q4_k, 12)                                                                    \
    X(MOEKIT_Q5_K, mk_q5_k, 13)                                                                    \
    X(MOEKIT_Q6_K, mk_q6_k, 14)                                                                    \
    X(MOEKIT_IQ4_NL, mk_iq4_nl, 20)                                                                \
    X(MOEKIT_IQ4_XS, mk_iq4_xs, 23)                                                                \
    X(MOEKIT_MXFP4, mk_mxfp4, 39)                                                                  \
    X(MOEKIT_NVFP4, mk_nvfp4, 40)                                                                  \
    X(MOEKIT_IQ1_S, mk_iq1_s, 19)                                                                  \
    X(MOEKIT_IQ1_M, mk_iq1_m, 29)                                                                  \
    X(MOEKIT_IQ2_XXS, mk_iq2_xxs, 16)                                                              \
    X(MOEKIT_IQ2_XS, mk_iq2_xs, 17)                                                                \
    X(MOEKIT_IQ2_S, mk_iq2_s, 22)                                                                  \
    X(MOEKIT_IQ3_XXS, mk_iq3_xxs, 18)                                                              \
    X(MOEKIT_IQ3_S, mk_iq3_s, 21)                                                                  \
    X(MOEKIT_TQ1_0, mk_tq1_0, 34)                                                                  \
    X(MOEKIT_TQ2_0, mk_tq2_0, 35)                                                                  \
    X(MOEKIT_Q1_0, mk_q1_0, 41)                                                                    \
    X(MOEKIT_Q2_0, mk_q2_0, 42)                                                                    \
    X(MOEKIT_Q6_0, mk_q6_0, 133)                                                                   \
    X(MOEKIT_IQ2_K, mk_iq2_k, 137)                                                                 \
    X(MOEKIT_IQ3_K, mk_iq3_k, 138)                                                                 \
    X(MOEKIT_IQ4_K, mk_iq4_k, 139)                                                                 \
    X(MOEKIT_IQ5_K, mk_iq5_k, 140)                                                                 \
    X(MOEKIT_IQ6_K, mk_iq6_k, 141)                                                                 \
    X(MOEKIT_IQ2_KS, mk_iq2_ks, 145)                                                               \
    X(MOEKIT_IQ3_KS, mk_iq3_ks, 156)                                                               \
    X(MOEKIT_IQ4_KS, mk_iq4_ks, 144)                                                               \
    X(MOEKIT_IQ4_KSS, mk_iq4_kss, 146)                                                             \
    X(MOEKIT_IQ5_KS, mk_iq5_ks, 152)

#define MK_DECLARE_BLOCK(id, definition, gguf_type) extern const struct mk_format definition;
MK_GGUF_BLOCKS(MK_DECLARE_BLOCK)

/* The values of IQ4_NL and the types that grew from it. */
extern const int8_t mk_non_linear_table[16];

#endif
