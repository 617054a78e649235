/* Writes a model's packed file. One pass over the layers' descriptions gives the outline, and a
 * second packs the matrices into their places. */
#include "base/sized.h"
#include "checkpoint/paths.h"
#include "family/model.h"
#include "packer/matrix.h"
#include "packer/outline.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"
#include <stdlib.h>

/* Progress is reported, and an interrupt noticed, after this many matrices for each thread. */
enum { BATCH_PER_THREAD = 6 };

struct packer {
    moekit_model *model;
    moekit_pack_options options;
    struct mk_imatrix imatrix;
    struct mk_outline outline;
    struct mk_draft draft;
    moekit_pack_report report;
    int64_t done, total; /* bytes of runs */
    bool imatrix_matches;

    /* The layer at hand. */
    struct mk_description description;
    struct mk_matrix_job *jobs;
    int64_t job_count, layer_bytes;
};

static moekit_status find_importance(struct packer *packer, int64_t expert,
                                     moekit_projection projection, struct mk_matrix_job *job,
                                     moekit_error *error) {
    const struct mk_description *description = &packer->description;
    /* GGUF files keep fixed experts, like the shared one, apart from the routed ones. */
    int64_t routed = description->routing.experts - description->identity_experts -
                     description->routing.fixed_experts;
    bool shared = expert == description->routing.experts;
    if (!packer->options.imatrix || !job->bytes || (expert >= routed && !shared)) return MOEKIT_OK;
    struct mk_imatrix_key key = {description->index, projection, shared, shared ? 1 : routed,
                                 job->source->matrix.columns};
    job->expert = shared ? 0 : expert;
    MK_TRY(mk_imatrix_find(&packer->imatrix, key, &job->importance, error));
    packer->imatrix_matches |= job->importance.squares != NULL;
    return MOEKIT_OK;
}

static void drop_layer(struct packer *packer) {
    free(packer->description.experts);
    free(packer->jobs);
    packer->description.experts = NULL;
    packer->jobs = NULL;
}

static moekit_status list_jobs(struct packer *packer, int64_t index, moekit_error *error) {
    const struct mk_layer_outline *place = &packer->outline.layers[index];
    struct mk_description *description = &packer->description;
    drop_layer(packer);
    MK_TRY(mk_model_describe(packer->model, index, description, error));
    mk_description_set_indexed(description, packer->options.codebooks == MOEKIT_CODEBOOKS_INDICES);
    packer->job_count = (description->routing.experts + 1) * MK_PROJECTIONS;
    packer->layer_bytes = 0;
    packer->jobs = calloc(packer->job_count, sizeof *packer->jobs);
    if (!packer->jobs) return mk_fail_memory(error, "the list of matrices");
    for (int64_t i = 0; i < packer->job_count; i++) {
        int64_t expert = i / MK_PROJECTIONS;
        moekit_projection projection = (moekit_projection)(i % MK_PROJECTIONS);
        const struct mk_source *source = &description->experts[expert].projections[projection];
        int64_t bytes = mk_source_plan(source, packer->options.quantize, NULL);
        packer->jobs[i] = (struct mk_matrix_job){
            .source = source,
            .record_position = place->records + i * (int64_t)sizeof(struct mk_record),
            .layer_start = place->start,
            .offset = packer->layer_bytes,
            .bytes = mk_round_up(bytes, MK_RUN_ALIGNMENT)};
        packer->layer_bytes += packer->jobs[i].bytes;
        MK_TRY(find_importance(packer, expert, projection, &packer->jobs[i], error));
    }
    return MOEKIT_OK;
}

static moekit_status make_outline(struct packer *packer, moekit_error *error) {
    struct mk_outline *outline = &packer->outline;
    memcpy(outline->header.source, mk_model_home(packer->model)->source, MK_SOURCE_NAME_BYTES);
    outline->header.quantize = packer->options.quantize;
    outline->header.calibrated = packer->options.imatrix != NULL;
    outline->header.imatrix = packer->imatrix.checksum;
    outline->layer_count = moekit_model_layer_count(packer->model);
    outline->layers = calloc(outline->layer_count, sizeof *outline->layers);
    if (!outline->layers) return mk_fail_memory(error, "the list of layers");
    for (int64_t i = 0; i < outline->layer_count; i++) {
        if (!moekit_model_is_moe_layer(packer->model, i)) continue;
        MK_TRY(list_jobs(packer, i, error));
        outline->layers[i].experts = packer->description.routing.experts;
        outline->layers[i].bytes = packer->layer_bytes;
        packer->total += packer->layer_bytes;
        if (mk_description_has_codebooks(&packer->description))
            outline->header.codebooks = packer->options.codebooks;
    }
    if (packer->options.imatrix && !packer->imatrix_matches)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the importance matrix has no entry for any of this model's experts",
                       packer->options.imatrix);
    return mk_outline_complete(outline, error);
}

struct batch {
    const struct packer *packer;
    struct mk_matrix_job *jobs;
};

static moekit_status write_range(const void *context, struct mk_range range, moekit_error *error) {
    const struct batch *batch = context;
    const struct packer *packer = batch->packer;
    for (int64_t i = range.begin; i < range.end; i++)
        MK_TRY(mk_write_matrix(&packer->draft, &packer->outline.header, &batch->jobs[i], error));
    return MOEKIT_OK;
}

static moekit_status write_layer(struct packer *packer, int64_t index, moekit_error *error) {
    const moekit_pack_options *options = &packer->options;
    MK_TRY(list_jobs(packer, index, error));
    int64_t most = options->threads * BATCH_PER_THREAD;
    for (int64_t first = 0; first < packer->job_count; first += most) {
        struct batch batch = {packer, packer->jobs + first};
        int64_t count = mk_min(most, packer->job_count - first);
        MK_TRY(mk_parallel_try((int)options->threads, count, write_range, &batch, error));
        for (const struct mk_matrix_job *job = batch.jobs; job < batch.jobs + count; job++) {
            packer->done += job->bytes;
            packer->report.matrices += job->bytes > 0;
            packer->report.resumed += job->resumed;
            packer->report.uncalibrated += job->uncalibrated;
        }
        if (options->progress) options->progress(options->context, packer->done, packer->total);
        MK_TRY(mk_check_interrupt(error));
    }
    return MOEKIT_OK;
}

static moekit_status read_options(moekit_pack_options *options, const moekit_pack_options *given,
                                  moekit_error *error) {
    if (given)
        MK_TRY(mk_sized_read(options, sizeof *options, given, "the packer's options", error));
    MK_TRY(mk_check_range("quantize", options->quantize, 0, MOEKIT_QUANTIZE_INT4, error));
    MK_TRY(mk_check_range("codebooks", options->codebooks, 0, MOEKIT_CODEBOOKS_EXPANDED, error));
    MK_TRY(mk_check_range("the number of threads", options->threads, 0, MOEKIT_MAX_THREADS, error));
    if (!options->threads) options->threads = mk_default_threads();
    if (!options->codebooks) options->codebooks = MOEKIT_CODEBOOKS_INDICES;
    if (!options->imatrix || options->quantize == MOEKIT_QUANTIZE_INT4) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "an importance matrix is only for int4");
}

/* A folder without an index counts each of its safetensors files as a shard. */
static moekit_status check_name(const struct packer *packer, const char *path,
                                moekit_error *error) {
    char parent[MK_PATH_MAX];
    mk_parent_folder(path, parent);
    if (!mk_has_suffix(path, ".safetensors") ||
        strcmp(moekit_model_container(packer->model), "safetensors") != 0 ||
        !mk_same_file(parent, mk_model_home(packer->model)->folder))
        return MOEKIT_OK;
    return mk_fail(
        error, MOEKIT_ERR_ARGUMENT,
        "%s could pass for a part of the checkpoint: end its name with " MK_PACKED_SUFFIX, path);
}

static moekit_status pack(struct packer *packer, const char *path, moekit_error *error) {
    struct mk_outline *outline = &packer->outline;
    MK_TRY(check_name(packer, path, error));
    if (packer->options.imatrix)
        MK_TRY(mk_imatrix_open(&packer->imatrix, packer->options.imatrix, error));
    MK_TRY(make_outline(packer, error));
    MK_TRY(mk_draft_open(&packer->draft, path, error));
    MK_TRY(mk_draft_begin(&packer->draft, outline->start, outline->start_bytes, outline->bytes,
                          error));
    for (int64_t i = 0; i < outline->layer_count; i++)
        if (outline->layers[i].experts) MK_TRY(write_layer(packer, i, error));
    MK_TRY(mk_model_check_unchanged(packer->model, error));
    packer->report.bytes = outline->bytes;
    packer->report.is_beside_model = mk_is_beside(mk_model_home(packer->model), path);
    return mk_draft_commit(&packer->draft, error);
}

moekit_status moekit_model_pack(moekit_model *model, const char *path,
                                const moekit_pack_options *options, moekit_pack_report *report,
                                moekit_error *error) {
    MK_REQUIRE(model, error);
    MK_REQUIRE(path, error);
    struct packer *packer = calloc(1, sizeof *packer);
    if (!packer) return mk_fail_memory(error, "the packer");
    packer->model = model;
    moekit_status status = read_options(&packer->options, options, error);
    if (status == MOEKIT_OK) status = pack(packer, path, error);
    if (status == MOEKIT_OK && report) MK_SIZED_FILL(moekit_pack_report, report, &packer->report);
    drop_layer(packer);
    mk_draft_close(&packer->draft, status == MOEKIT_ERR_INTERRUPTED);
    mk_imatrix_close(&packer->imatrix);
    free(packer->outline.layers);
    free(packer->outline.start);
    free(packer);
    return status;
}
