#include "store/packed_file.h"

#include "checkpoint/foreign.h"
#include "checkpoint/safetensors.h"
#include "format/quantize.h"
#include "store/checksum.h"
#include <stdio.h>
#include <stdlib.h>

uint64_t mk_record_seal(const struct mk_record *record, uint64_t header_checksum,
                        int64_t position) {
    return mk_checksum(record, offsetof(struct mk_record, seal), header_checksum + position);
}

bool mk_is_packed_file(const struct mk_file *file) {
    char found[sizeof MK_PACKED_START - 1];
    return mk_file_read(file, sizeof(uint64_t), sizeof found, found, NULL) == MOEKIT_OK &&
           memcmp(found, MK_PACKED_START, sizeof found) == 0;
}

static moekit_status fail_damaged(const struct mk_file *file, const char *what,
                                  moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: the packed file is damaged in %s", file->path,
                   what);
}

static const char *text_of(const struct mk_checkpoint *container, const char *key) {
    const char *text = mk_json_string(mk_json_member(container->metadata, key));
    return text ? text : "";
}

/* Returns -1 for any other name. */
static int choice_of(const char *text, const char *const *names) {
    for (int i = 0; names[i]; i++)
        if (strcmp(text, names[i]) == 0) return i;
    return -1;
}

static moekit_status check_header_checksum(const struct mk_checkpoint *container,
                                           uint64_t *checksum, moekit_error *error) {
    const struct mk_file *file = &container->files[0];
    const struct mk_tensor *tensor = mk_tensors_find(&container->tensors, "checksum");
    if (!tensor || tensor->bytes != sizeof *checksum || tensor->offset > MK_MAX_HEADER_BYTES)
        return fail_damaged(file, "its header", error);
    uint8_t *bytes = malloc(tensor->offset + tensor->bytes);
    if (!bytes) return mk_fail_memory(error, "a packed file's header");
    moekit_status status = mk_file_read(file, 0, tensor->offset + tensor->bytes, bytes, error);
    if (status == MOEKIT_OK) {
        *checksum = mk_load_u64(bytes + tensor->offset);
        if (*checksum != mk_checksum(bytes, tensor->offset, 0))
            status = fail_damaged(file, "its header", error);
    }
    free(bytes);
    return status;
}

static moekit_status read_header(struct mk_checkpoint *container, const char *path,
                                 struct mk_packed_header *header, moekit_error *error) {
    *header = (struct mk_packed_header){0};
    container->metadata = json_object_new_object();
    if (!container->metadata) return mk_fail_memory(error, "a packed file's header");
    moekit_status status = mk_safetensors_add(container, path, error);
    const struct mk_file *file = &container->files[0];
    if (!container->file_count || status == MOEKIT_ERR_MEMORY) return status;
    if (!mk_is_packed_file(file))
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: this is no packed file of moekit's, or its start is damaged", path);

    int quantize = choice_of(text_of(container, "quantize"), mk_quantize_names);
    int codebooks = choice_of(text_of(container, "codebooks"), mk_codebooks_names);
    int64_t version = strtoll(text_of(container, "version"), NULL, 10);
    bool later = version > MK_PACKED_VERSION;
    if (status == MOEKIT_OK && !later) {
        MK_TRY(check_header_checksum(container, &header->checksum, error));
        if (version < 1 || quantize < 0 || codebooks < 0)
            return fail_damaged(file, "its metadata", error);
        header->codebooks = codebooks;
        header->calibrated = strcmp(text_of(container, "imatrix"), "none") != 0;
        header->imatrix = strtoull(text_of(container, "imatrix"), NULL, 16);
        if (header->calibrated && quantize != MOEKIT_QUANTIZE_INT4)
            return fail_damaged(file, "its metadata", error);
    }
    if (quantize >= 0) {
        header->quantize = quantize;
        snprintf(header->source, sizeof header->source, "%s", text_of(container, "source"));
    }
    if (!later) return status;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "%s: the packed file has version %" PRId64 ", and this moekit reads version %d: "
                   "use a later moekit, or pack the model again",
                   path, version, MK_PACKED_VERSION);
}

moekit_status mk_packed_header_read(const char *path, struct mk_packed_header *header,
                                    moekit_error *error) {
    *header = (struct mk_packed_header){0};
    struct mk_checkpoint *container = calloc(1, sizeof *container);
    if (!container) return mk_fail_memory(error, "a packed file");
    moekit_status status = read_header(container, path, header, error);
    mk_checkpoint_close(container);
    free(container);
    return status;
}

static const struct mk_tensor *layer_tensor(const struct mk_checkpoint *container, int64_t index,
                                            const char *kind) {
    char name[64];
    snprintf(name, sizeof name, "layers.%" PRId64 ".%s", index, kind);
    return mk_tensors_find(&container->tensors, name);
}

static bool lies_in_layer(const struct mk_packed_layer *layer, const struct mk_record *record) {
    return record->offset >= 0 && record->bytes >= 0 && record->offset % MK_RUN_ALIGNMENT == 0 &&
           record->bytes % MK_RUN_ALIGNMENT == 0 && record->bytes <= layer->bytes - record->offset;
}

static moekit_status read_records(struct mk_packed_layer *layer, const struct mk_tensor *table,
                                  moekit_error *error) {
    struct mk_record *records = malloc(table->bytes);
    if (!records) return mk_fail_memory(error, "a packed file's index");
    moekit_status status = mk_file_read(table->file, table->offset, table->bytes, records, error);
    for (int32_t i = 0; status == MOEKIT_OK && i < (layer->experts + 1) * MK_PROJECTIONS; i++) {
        int64_t position = table->offset + i * (int64_t)sizeof *records;
        if (records[i].seal != mk_record_seal(&records[i], layer->header.checksum, position) ||
            !lies_in_layer(layer, &records[i]))
            status = fail_damaged(table->file, table->name, error);
        int32_t expert = i / MK_PROJECTIONS;
        layer->matrices[i] =
            (struct mk_prepacked){records[i], layer, expert < layer->experts ? expert : -1,
                                  .projection = i % MK_PROJECTIONS};
    }
    free(records);
    return status;
}

static moekit_status open_layer(struct mk_checkpoint *container, const char *path, int64_t index,
                                struct mk_packed_layer **opened, moekit_error *error) {
    struct mk_packed_header header;
    MK_TRY(read_header(container, path, &header, error));
    const struct mk_tensor *table = layer_tensor(container, index, "index");
    const struct mk_tensor *experts = layer_tensor(container, index, "experts");
    if (!table || !experts)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the packed file has no layer %" PRId64 ", so it is of another model",
                       path, index);
    int64_t count = table->bytes / (int64_t)sizeof(struct mk_record);
    if (count <= MK_PROJECTIONS || count % MK_PROJECTIONS ||
        count / MK_PROJECTIONS > MOEKIT_MAX_EXPERTS + 1 || experts->offset % MK_RUN_ALIGNMENT ||
        table->bytes % (int64_t)sizeof(struct mk_record) || !experts->bytes)
        return fail_damaged(table->file, "its header", error);
    struct mk_packed_layer *layer = calloc(1, sizeof *layer + count * sizeof *layer->matrices);
    if (!layer) return mk_fail_memory(error, "a packed file's index");
    *opened = layer;
    layer->header = header;
    layer->index = index;
    layer->experts = count / MK_PROJECTIONS - 1;
    layer->start = experts->offset;
    layer->bytes = experts->bytes;
    MK_TRY(read_records(layer, table, error));
    layer->file = container->files[0]; /* the one that was checked, whatever has the name by now */
    container->file_count = 0;
    return MOEKIT_OK;
}

moekit_status mk_packed_layer_open(const char *path, int64_t index, struct mk_packed_layer **layer,
                                   moekit_error *error) {
    *layer = NULL;
    struct mk_checkpoint *container = calloc(1, sizeof *container);
    if (!container) return mk_fail_memory(error, "a packed file");
    moekit_status status = open_layer(container, path, index, layer, error);
    mk_checkpoint_close(container);
    free(container);
    if (status == MOEKIT_OK) return status;
    mk_packed_layer_free(*layer);
    *layer = NULL;
    return status;
}

void mk_packed_layer_free(struct mk_packed_layer *layer) {
    if (!layer) return;
    mk_mapping_free(&layer->mapping);
    mk_file_close(&layer->file);
    free(layer);
}
