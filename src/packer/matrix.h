/* Packs one matrix into a draft. */
#ifndef MK_PACKER_MATRIX_H
#define MK_PACKER_MATRIX_H

#include "packer/draft.h"
#include "packer/imatrix.h"
#include "store/packed_file.h"

struct mk_matrix_job {
    const struct mk_source *source; /* may be absent */
    int64_t expert;                 /* its row in `importance` */
    struct mk_imatrix_entry importance;
    int64_t record_position, layer_start; /* in the file */
    int64_t offset, bytes;                /* as in its record */

    bool resumed, uncalibrated; /* the outcome; see moekit_pack_report */
};

/* Writes the run and then the record, unless the draft has both already, whole and current. */
moekit_status mk_write_matrix(const struct mk_draft *draft, const struct mk_packed_header *header,
                              struct mk_matrix_job *job, moekit_error *error);

#endif
