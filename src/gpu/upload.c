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

/* `start` is where the matrix's slot lies in the buffer. */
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
        .steps = (int32_t)w->kblocks,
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

static moekit_status send(const struct job *job, int64_t index, const struct mk_weights *weights,
                          moekit_error *error) {
    job->matrices[index] = describe(weights, job->starts[index]);
    int64_t bytes = mk_source_plan(&weights->source, weights->quantize, NULL);
    MK_UNPOISON(weights->buffer, bytes); /* the gaps between its parts go too */
    return moekit_device_upload(job->device, NULL, mk_array_at(job->whole, job->starts[index]),
                                weights->buffer, bytes, error);
}

static moekit_status send_range(const void *context, struct mk_range range, moekit_error *error) {
    const struct job *job = context;
    struct mk_pages slot = {0};
    struct mk_file_window window = {0};
    moekit_status status = MOEKIT_OK;
    for (int64_t i = range.begin; status == MOEKIT_OK && i < range.end; i++) {
        const struct mk_weights *stored = &job->upload->store->weights[i];
        int64_t bytes = job->starts[i + 1] - job->starts[i];
        if (bytes == 0) continue;
        if (i >= job->upload->first_loaded) {
            status = send(job, i, stored, error);
            continue;
        }
        if (bytes > slot.bytes) {
            mk_pages_free(&slot);
            status = mk_pages_create(&slot, bytes, "a matrix on its way to the device", error);
        }
        struct mk_weights packed = {stored->source, stored->quantize, .buffer = slot.data};
        if (status == MOEKIT_OK) status = mk_weights_pack(&packed, 1, &window, error);
        if (status == MOEKIT_OK) status = send(job, i, &packed, error);
    }
    mk_file_window_free(&window);
    mk_pages_free(&slot);
    return status;
}

static void lay_out(struct job *job, struct mk_cutter *cutter, struct mk_uploaded *uploaded) {
    const struct mk_upload *upload = job->upload;
    mk_cut(cutter, upload->store->count * (int64_t)sizeof *job->matrices);
    for (int i = 0; i < MK_MOST_TABLES; i++)
        uploaded->tables[i] = mk_cut(cutter, upload->tables[i].data ? upload->tables[i].bytes : 0);
    for (int64_t i = 0; i < upload->store->count; i++) {
        const struct mk_weights *weights = &upload->store->weights[i];
        job->starts[i] = cutter->used;
        if (!upload->chosen || upload->chosen[i])
            mk_cut(cutter, mk_source_plan(&weights->source, weights->quantize, NULL));
    }
    job->starts[upload->store->count] = cutter->used;
}

static moekit_status send_all(struct job *job, struct mk_uploaded *uploaded, moekit_error *error) {
    const struct mk_upload *upload = job->upload;
    if (!job->starts || !job->matrices) return mk_fail_memory(error, "the list of matrices");
    struct mk_cutter cutter = {0};
    lay_out(job, &cutter, uploaded);
    for (int64_t i = 0; i < upload->store->count; i++)
        if (job->starts[i + 1] - job->starts[i] > INT32_MAX)
            return mk_fail(error, MOEKIT_ERR_LIMIT, "a matrix on a device must be under 2 GiB");
    MK_TRY(mk_buffer_create(job->device, &uploaded->buffer, cutter.used, upload->what, error));
    job->whole = uploaded->buffer.array;
    lay_out(job, &(struct mk_cutter){.whole = job->whole}, uploaded);
    for (int i = 0; i < MK_MOST_TABLES; i++)
        if (upload->tables[i].data)
            MK_TRY(moekit_device_upload(job->device, NULL, uploaded->tables[i],
                                        upload->tables[i].data, upload->tables[i].bytes, error));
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
