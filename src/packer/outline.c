#include "packer/outline.h"

#include "checkpoint/foreign.h"
#include "checkpoint/json.h"
#include "format/quantize.h"
#include "store/checksum.h"
#include <stdio.h>
#include <stdlib.h>

enum { WORD = sizeof(uint64_t) }; /* of the header's length, and of its checksum */

static moekit_status add_metadata(json_object *root, const struct mk_outline *outline,
                                  moekit_error *error) {
    const struct mk_packed_header *header = &outline->header;
    char version[16];
    char imatrix[17] = "none";
    snprintf(version, sizeof version, "%d", MK_PACKED_VERSION);
    if (header->calibrated) snprintf(imatrix, sizeof imatrix, "%016" PRIx64, header->imatrix);
    const char *const pairs[][2] = {{"format", MK_PACKED_FORMAT},
                                    {"version", version},
                                    {"source", header->source},
                                    {"quantize", mk_quantize_names[header->quantize]},
                                    {"codebooks", mk_codebooks_names[header->codebooks]},
                                    {"imatrix", imatrix},
                                    {"writer", "moekit " MK_VERSION}};
    json_object *metadata = json_object_new_object();
    MK_TRY(mk_json_set(root, "__metadata__", metadata, error));
    for (int i = 0; i < MK_COUNT(pairs); i++)
        MK_TRY(mk_json_set(metadata, pairs[i][0], json_object_new_string(pairs[i][1]), error));
    return MOEKIT_OK;
}

/* Adds a tensor at `*end`, and moves that past it. */
static moekit_status add_tensor(json_object *root, const char *name, const char *type,
                                const char *shape, int64_t bytes, int64_t *end,
                                moekit_error *error) {
    char text[192];
    snprintf(text, sizeof text,
             "{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", type,
             shape, *end, *end + bytes);
    *end += bytes;
    return mk_json_set(root, name, json_tokener_parse(text), error);
}

/* The layers' offsets count from the end of the JSON here. The runs begin at `*runs`. */
static moekit_status add_tensors(json_object *root, struct mk_outline *outline, int64_t *runs,
                                 moekit_error *error) {
    char name[64];
    char shape[64];
    int64_t *end = &outline->bytes;
    MK_TRY(add_tensor(root, "checksum", "U64", "1", WORD, end, error));
    for (int64_t i = 0; i < outline->layer_count; i++) {
        struct mk_layer_outline *layer = &outline->layers[i];
        if (!layer->experts) continue;
        int64_t bytes = (layer->experts + 1) * MK_PROJECTIONS * (int64_t)sizeof(struct mk_record);
        snprintf(name, sizeof name, "layers.%" PRId64 ".index", i);
        snprintf(shape, sizeof shape, "%" PRId64 ",%d,%d", layer->experts + 1, MK_PROJECTIONS,
                 MK_RECORD_WORDS);
        layer->records = *end;
        MK_TRY(add_tensor(root, name, "U64", shape, bytes, end, error));
    }
    *runs = *end;
    for (int64_t i = 0; i < outline->layer_count; i++) {
        struct mk_layer_outline *layer = &outline->layers[i];
        if (!layer->experts) continue;
        snprintf(name, sizeof name, "layers.%" PRId64 ".experts", i);
        snprintf(shape, sizeof shape, "%" PRId64, layer->bytes);
        layer->start = *end;
        MK_TRY(add_tensor(root, name, "U8", shape, layer->bytes, end, error));
    }
    return MOEKIT_OK;
}

/* safetensors allows no gaps between tensors, so spaces after the JSON are what aligns the runs. */
static moekit_status write_start(json_object *root, struct mk_outline *outline,
                                 moekit_error *error) {
    int64_t runs = 0;
    MK_TRY(add_metadata(root, outline, error));
    MK_TRY(add_tensors(root, outline, &runs, error));
    size_t length = 0;
    const char *json = json_object_to_json_string_length(root, JSON_C_TO_STRING_PLAIN, &length);
    int64_t data = mk_round_up(WORD + (int64_t)length + runs, MK_RUN_ALIGNMENT) - runs;
    outline->start_bytes = data + WORD;
    outline->start = json ? malloc(outline->start_bytes) : NULL;
    if (!outline->start) return mk_fail_memory(error, "a packed file's header");
    memset(outline->start, ' ', data);
    memcpy(outline->start, &(int64_t){data - WORD}, WORD);
    memcpy(outline->start + WORD, json, length);
    outline->header.checksum = mk_checksum(outline->start, data, 0);
    memcpy(outline->start + data, &outline->header.checksum, WORD);
    outline->bytes += data;
    for (int64_t i = 0; i < outline->layer_count; i++) {
        outline->layers[i].records += data;
        outline->layers[i].start += data;
    }
    return MOEKIT_OK;
}

moekit_status mk_outline_complete(struct mk_outline *outline, moekit_error *error) {
    json_object *root = json_object_new_object();
    if (!root) return mk_fail_memory(error, "a packed file's header");
    moekit_status status = write_start(root, outline, error);
    json_object_put(root);
    return status;
}
