#include "packer/matrix.h"

#include "base/sanitizer.h"
#include "format/quantize.h"
#include "store/checksum.h"
#include "store/identity.h"
#include "store/store.h"
#include <stdlib.h>

struct work {
    const struct mk_draft *draft;
    const struct mk_packed_header *header;
    struct mk_matrix_job *job;
    struct mk_record record;
    struct mk_file_window window;
    struct mk_pages run;
    struct mk_importance importance;
};

static moekit_status read_importance(struct work *work, moekit_error *error) {
    struct mk_matrix_job *job = work->job;
    const moekit_matrix *matrix = &job->source->matrix;
    struct mk_layout stored = mk_matrix_layout(matrix, mk_source_parts(job->source));
    if (!work->header->calibrated || !mk_quantized_layout(&stored, work->header->quantize))
        return MOEKIT_OK;
    bool measured = false;
    MK_TRY(mk_imatrix_read(&job->importance, job->expert, matrix->columns, &work->importance,
                           &measured, error));
    job->uncalibrated = !measured;
    return MOEKIT_OK;
}

/* A power cut may have saved a record without its run, so the run is read and checked. A bias is
 * under no digest, so a matrix that has one is kept only if its files are untouched. */
static bool take_earlier_run(struct work *work) {
    const struct mk_matrix_job *job = work->job;
    const struct mk_file *file = &work->draft->file;
    struct mk_record earlier;
    if (!work->draft->resumed ||
        mk_file_read(file, job->record_position, sizeof earlier, &earlier, NULL) != MOEKIT_OK)
        return false;
    const struct mk_record *now = &work->record;
    bool has_bias = mk_has_part(mk_source_parts(job->source), MK_BIAS);
    if (earlier.seal != mk_record_seal(&earlier, work->header->checksum, job->record_position) ||
        earlier.offset != now->offset || earlier.bytes != now->bytes || earlier.form != now->form ||
        earlier.digest != now->digest || (has_bias && earlier.stamp != now->stamp))
        return false;
    uint8_t *run = work->run.data;
    if (mk_file_read(file, job->layer_start + job->offset, job->bytes, run, NULL) != MOEKIT_OK ||
        mk_checksum(run, job->bytes, 0) != earlier.checksum) {
        memset(run, 0, job->bytes);
        return false;
    }
    earlier.stamp = now->stamp;
    work->record = earlier;
    return true;
}

static moekit_status write_run(struct work *work, moekit_error *error) {
    const struct mk_matrix_job *job = work->job;
    struct mk_weights weights = {*job->source, work->header->quantize, .buffer = work->run.data};
    if (work->importance.variances) weights.source.importance = &work->importance;
    MK_TRY(mk_weights_pack(&weights, 1, &work->window, error));
    MK_UNPOISON(weights.buffer, job->bytes); /* the gaps between its parts go too, as zeros */
    work->record.offsets = mk_packed_offsets(&weights.packed, weights.buffer);
    work->record.layout = mk_layout_identity(&weights.packed);
    work->record.checksum = mk_checksum(weights.buffer, job->bytes, 0);
    return mk_draft_write(work->draft, job->layer_start + job->offset, job->bytes, weights.buffer,
                          error);
}

static moekit_status fill_record(struct work *work, moekit_error *error) {
    struct mk_matrix_job *job = work->job;
    work->record = (struct mk_record){job->offset, job->bytes, .form = mk_source_form(job->source),
                                      .stamp = mk_source_stamp(job->source)};
    MK_TRY(mk_source_digest(job->source, &work->window, &work->record.digest, error));
    MK_TRY(read_importance(work, error));
    MK_TRY(mk_pages_create(&work->run, job->bytes, "a packed matrix", error));
    job->resumed = take_earlier_run(work);
    return job->resumed ? MOEKIT_OK : write_run(work, error);
}

moekit_status mk_write_matrix(const struct mk_draft *draft, const struct mk_packed_header *header,
                              struct mk_matrix_job *job, moekit_error *error) {
    struct work work = {draft, header, .job = job};
    moekit_status status = job->bytes ? fill_record(&work, error) : MOEKIT_OK;
    mk_file_window_free(&work.window);
    mk_pages_free(&work.run);
    free(work.importance.variances);
    MK_TRY(status);
    work.record.seal = mk_record_seal(&work.record, header->checksum, job->record_position);
    return mk_draft_write(draft, job->record_position, sizeof work.record, &work.record, error);
}
