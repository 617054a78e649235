#include "gpu/upload.h"

#include "base/sanitizer.h"
#include "threads/parallel.h"
#include <stdlib.h>

struct job {
    moekit_device *device;
    const struct mk_upload *upload;
    moekit_device_array whole;
    int64_t *starts; /* of each matrix, and the end of the last */
    struct mk_gpu_matrix *matrices;
};

/* For kernels, a packed matrix whose buffer lies `start` bytes into theirs. */
static struct mk_gpu_matrix describe(const struct mk_weights *weights, int64_t start) {
    const struct mk_packed *w = &weights->packed;
    const struct mk_layout *layout = &w->layout;
    struct mk_scale_place first = mk_group_place(layout, 0);
    int64_t record = first.offsets - first.scales + MK_PANEL * mk_offset_bytes(layout);
#define PLACE(part) ((part) ? start + ((const uint8_t *)(part)-weights->buffer) : 0)
    struct mk_gpu_matrix matrix = {
        .codes = PLACE(w->codes),
        .scales = PLACE(w->scales),
        .bias = PLACE(w->bias),
        .order = PLACE(w->column_order),
        .plane_stride = (uint32_t)w->plane_stride,
        .rows = (int32_t)w->rows,
        .kblocks = (int32_t)w->kblocks,
        .values = layout->values,
        .bits = layout->bits,
        .has_table = layout->table != NULL,
        .group = (int32_t)layout->group,
        .scaling = layout->scaling,
        .offset = layout->offset,
        .panel_scale_bytes = (int32_t)w->panel_scale_bytes,
        .header_bytes = (int32_t)first.scales,
        .record_bytes = (int32_t)record,
        .super_bytes =
            (int32_t)mk_group_place(layout, mk_ceil_div(MK_SUPERBLOCK, layout->group)).super_scales,
        .zero = layout->zero,
        .factor = w->factor,
    };
    if (layout->table) memcpy(matrix.table, layout->table, (size_t)1 << layout->bits);
    return matrix;
}

static int64_t bytes_of(const struct mk_weights *weights) {
    return mk_source_plan(&weights->source, weights->quantize, NULL);
}

moekit_status mk_check_uploadable(const struct mk_store *store, moekit_error *error) {
    for (const struct mk_weights *w = store->weights; w < store->weights + store->count; w++) {
        if (w->source.matrix.weights.format == MOEKIT_NF4)
            return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "NF4 weights do not run on a device");
        if (bytes_of(w) > INT32_MAX)
            return mk_fail(error, MOEKIT_ERR_LIMIT, "a matrix on a device must be under 2 GiB");
    }
    return MOEKIT_OK;
}

int64_t mk_gather_matrices(const struct mk_weights *weights, int count, uint8_t *block) {
    struct mk_gpu_matrix matrices[MK_PROJECTIONS] = {{0}};
    struct mk_cutter cutter = {0};
    mk_cut(&cutter, sizeof matrices);
    for (int i = 0; i < count; i++) {
        int64_t bytes = bytes_of(&weights[i]);
        if (block && bytes) {
            matrices[i] = describe(&weights[i], cutter.used);
            MK_UNPOISON(weights[i].buffer, bytes); /* the gaps between its parts go too */
            memcpy(block + cutter.used, weights[i].buffer, bytes);
        }
        mk_cut(&cutter, bytes);
    }
    if (block) memcpy(block, matrices, sizeof matrices);
    return cutter.used;
}

void mk_cut_tables(const struct mk_upload *upload, struct mk_cutter *cutter,
                   struct mk_uploaded *uploaded) {
    for (int i = 0; i < MK_MAX_TABLES; i++)
        uploaded->tables[i] = mk_cut(cutter, upload->tables[i].data ? upload->tables[i].bytes : 0);
}

moekit_status mk_upload_tables(moekit_device *device, const struct mk_upload *upload,
                               const struct mk_uploaded *uploaded, moekit_error *error) {
    for (int i = 0; i < MK_MAX_TABLES; i++)
        if (upload->tables[i].data)
            MK_TRY(moekit_device_upload(device, NULL, uploaded->tables[i], upload->tables[i].data,
                                        upload->tables[i].bytes, error));
    return MOEKIT_OK;
}

moekit_status mk_pack_copies(const struct mk_weights *stored, int count, struct mk_weights *copies,
                             struct mk_pages *pages, moekit_error *error) {
    for (int i = 0; i < count; i++)
        copies[i] = (struct mk_weights){stored[i].source, .quantize = stored[i].quantize};
    int64_t bytes = mk_weights_place(copies, count, NULL);
    if (bytes > pages->bytes) {
        mk_pages_free(pages);
        MK_TRY(mk_pages_create(pages, bytes, "weights on their way to the device", error));
    }
    mk_weights_place(copies, count, pages->data);
    struct mk_file_window window = {0};
    moekit_status status = MOEKIT_OK;
    for (int i = 0; status == MOEKIT_OK && i < count; i++)
        status = mk_weights_pack(&copies[i], 1, &window, error);
    mk_file_window_free(&window);
    return status;
}

static moekit_status send_matrix(const struct job *job, int64_t index, struct mk_pages *pages,
                                 moekit_error *error) {
    const struct mk_weights *weights = &job->upload->store->weights[index];
    struct mk_weights copy;
    if (index < job->upload->first_loaded) {
        MK_TRY(mk_pack_copies(weights, 1, &copy, pages, error));
        weights = &copy;
    }
    job->matrices[index] = describe(weights, job->starts[index]);
    MK_UNPOISON(weights->buffer, bytes_of(weights)); /* the gaps between its parts go too */
    return moekit_device_upload(job->device, NULL, mk_array_at(job->whole, job->starts[index]),
                                weights->buffer, bytes_of(weights), error);
}

static moekit_status send_range(const void *context, struct mk_range range, moekit_error *error) {
    const struct job *job = context;
    struct mk_pages pages = {0};
    moekit_status status = MOEKIT_OK;
    for (int64_t i = range.begin; status == MOEKIT_OK && i < range.end; i++)
        if (job->starts[i + 1] > job->starts[i]) status = send_matrix(job, i, &pages, error);
    mk_pages_free(&pages);
    return status;
}

static void lay_out(struct job *job, struct mk_cutter *cutter, struct mk_uploaded *uploaded) {
    const struct mk_upload *upload = job->upload;
    mk_cut(cutter, upload->store->count * (int64_t)sizeof *job->matrices);
    mk_cut_tables(upload, cutter, uploaded);
    for (int64_t i = 0; i < upload->store->count; i++) {
        const struct mk_weights *weights = &upload->store->weights[i];
        job->starts[i] = cutter->used;
        if (i >= upload->experts * MK_PROJECTIONS || upload->on_device[i / MK_PROJECTIONS])
            mk_cut(cutter, bytes_of(weights));
    }
    job->starts[upload->store->count] = cutter->used;
}

static moekit_status send_all(struct job *job, struct mk_uploaded *uploaded, moekit_error *error) {
    const struct mk_upload *upload = job->upload;
    if (!job->starts || !job->matrices) return mk_fail_memory(error, "the list of matrices");
    MK_TRY(mk_check_uploadable(upload->store, error));
    struct mk_cutter cutter = {0};
    lay_out(job, &cutter, uploaded);
    MK_TRY(mk_buffer_create(job->device, &uploaded->buffer, cutter.used, upload->what, error));
    job->whole = uploaded->buffer.array;
    lay_out(job, &(struct mk_cutter){.whole = job->whole}, uploaded);
    MK_TRY(mk_upload_tables(job->device, upload, uploaded, error));
    MK_TRY(mk_parallel_try(upload->threads, upload->store->count, send_range, job, error));
    return moekit_device_upload(job->device, NULL, job->whole, job->matrices,
                                upload->store->count * (int64_t)sizeof *job->matrices, error);
}

moekit_status mk_upload(moekit_device *device, const struct mk_upload *upload,
                        struct mk_uploaded *uploaded, moekit_error *error) {
    int64_t count = upload->store->count;
    struct job job = {device, upload, .starts = calloc(count + 1, sizeof *job.starts),
                      .matrices = calloc(count, sizeof *job.matrices)};
    *uploaded = (struct mk_uploaded){0};
    moekit_status status = send_all(&job, uploaded, error);
    if (status != MOEKIT_OK) mk_buffer_free(device, &uploaded->buffer);
    free(job.starts);
    free(job.matrices);
    return status;
}
