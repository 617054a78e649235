/* Packs the common formats a panel at a time, straight from their stored bytes. A streamed expert
 * is packed at every miss. These packers are faster than a disk, so one reader's packing hides
 * behind the others' reads. The bytes are those that mk_pack_row() gives. */
#ifndef MK_FORMAT_PANELS_PANELS_H
#define MK_FORMAT_PANELS_PANELS_H

#include "format/packed.h"
#include <moekit/matrix.h>

/* `rows` has the stored bytes of all 16 rows, `stride` apart. */
typedef void mk_panel_packer(const struct mk_packed *packed, int64_t panel, const uint8_t *rows,
                             int64_t stride);

/* X(the format, its packer) */
#define MK_PANEL_PACKERS(X)                                                                        \
    X(MOEKIT_F32, mk_pack_f32_panel)                                                               \
    X(MOEKIT_BF16, mk_pack_bf16_panel)                                                             \
    X(MOEKIT_Q4_0, mk_pack_q4_0_panel)                                                             \
    X(MOEKIT_Q4_1, mk_pack_q4_1_panel)                                                             \
    X(MOEKIT_Q5_0, mk_pack_q5_0_panel)                                                             \
    X(MOEKIT_Q5_1, mk_pack_q5_1_panel)                                                             \
    X(MOEKIT_Q8_0, mk_pack_q8_0_panel)                                                             \
    X(MOEKIT_IQ4_NL, mk_pack_iq4_nl_panel)                                                         \
    X(MOEKIT_MXFP4, mk_pack_mxfp4_panel)                                                           \
    X(MOEKIT_Q2_K, mk_pack_q2_k_panel)                                                             \
    X(MOEKIT_Q3_K, mk_pack_q3_k_panel)                                                             \
    X(MOEKIT_Q4_K, mk_pack_q4_k_panel)                                                             \
    X(MOEKIT_Q5_K, mk_pack_q5_k_panel)                                                             \
    X(MOEKIT_Q6_K, mk_pack_q6_k_panel)                                                             \
    X(MOEKIT_IQ4_XS, mk_pack_iq4_xs_panel)                                                         \
    X(MOEKIT_IQ1_S, mk_pack_iq1_s_panel)                                                           \
    X(MOEKIT_IQ1_M, mk_pack_iq1_m_panel)                                                           \
    X(MOEKIT_IQ2_XXS, mk_pack_iq2_xxs_panel)                                                       \
    X(MOEKIT_IQ2_XS, mk_pack_iq2_xs_panel)                                                         \
    X(MOEKIT_IQ2_S, mk_pack_iq2_s_panel)                                                           \
    X(MOEKIT_IQ3_XXS, mk_pack_iq3_xxs_panel)                                                       \
    X(MOEKIT_IQ3_S, mk_pack_iq3_s_panel)

#define MK_DECLARE_PANEL_PACKER(format, packer) mk_panel_packer packer;
MK_PANEL_PACKERS(MK_DECLARE_PANEL_PACKER)

/* Returns NULL for a matrix that has to be packed row by row. */
mk_panel_packer *mk_panel_packer_for(const moekit_matrix *matrix, const struct mk_packed *packed);

#endif
