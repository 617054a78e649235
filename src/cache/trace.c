#include "cache/trace.h"

#include "base/numbers.h"
#include "cache/records.h"
#include "os/atomic_file.h"
#include <errno.h>
#include <stdlib.h>

static const char format[] = "moekit-trace";
enum { VERSION = 1, MOST_LAYERS = 4096, MOST_TOKENS = 1 << 20 };

struct mk_declared_layer {
    struct mk_layer_shape shape;
    struct mk_layer_origin origin;
};

/* A slip in the arguments must not destroy a checkpoint, an input or a profile. */
static moekit_status locate(struct mk_atomic_file *file, const char *path, moekit_error *error) {
    MK_TRY(mk_atomic_file_locate(file, path, error));
    struct mk_file_info info;
    if (file->direct || !mk_path_info(path, &info) || !info.bytes) return MOEKIT_OK;
    moekit_status status = mk_records_check_format(path, format, error);
    if (status != MOEKIT_ERR_FORMAT) return status;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "the trace would overwrite %s, which is not a trace: choose another name, or "
                   "delete that file",
                   path);
}

moekit_status mk_trace_open(struct mk_trace *trace, const char *path, moekit_error *error) {
    struct mk_atomic_file file;
    MK_TRY(locate(&file, path, error));
    MK_TRY(mk_output_path(path, &trace->path, error));
    trace->declared = calloc(MOST_LAYERS, sizeof *trace->declared);
    if (!trace->declared) return mk_fail_memory(error, "a trace");
    trace->spool = mk_open_spool(&file);
    if (!trace->spool)
        return mk_fail(error, MOEKIT_ERR_IO, "cannot write a temporary file for %s: %s", path,
                       strerror(errno));
    mk_records_begin(trace->spool, format, VERSION);
    /* Every record is flushed, or a forked child would write it a second time when it exits. */
    fflush(trace->spool);
    return MOEKIT_OK;
}

int64_t mk_trace_layer(struct mk_trace *trace, const struct mk_layer_shape *shape,
                       struct mk_layer_origin origin) {
    if (!trace->spool) return 0;
    struct mk_declared_layer layer = {*shape, origin};
    mk_lock_stream(trace->spool);
    int64_t remembered = mk_min(trace->declared_count, MOST_LAYERS);
    int64_t number = 0;
    while (number < remembered && memcmp(&trace->declared[number], &layer, sizeof layer) != 0)
        number++;
    if (number == remembered) {
        number = trace->declared_count++;
        if (number < MOST_LAYERS) trace->declared[number] = layer;
        mk_records_begin_shape(trace->spool, shape);
        fputs("}\n", trace->spool);
        fflush(trace->spool);
    }
    mk_unlock_stream(trace->spool);
    return number;
}

void mk_trace_call(struct mk_trace *trace, const struct mk_trace_call *call) {
    if (!trace->spool) return;
    mk_lock_stream(trace->spool);
    fprintf(trace->spool, "{\"layer\":%" PRId64 ",\"tokens\":%" PRId64 ",\"shared\":%s,\"ids\":[",
            call->layer, call->tokens, call->shared ? "true" : "false");
    for (int64_t i = 0; i < call->tokens * call->top_k; i++)
        fprintf(trace->spool, "%s%d", i ? "," : "", call->ids[i]);
    fputs("]}\n", trace->spool);
    fflush(trace->spool);
    mk_unlock_stream(trace->spool);
}

static bool copy_spool(FILE *stream, const void *context) {
    FILE *spool = ((const struct mk_trace *)context)->spool;
    errno = ENOSPC; /* the likely cause of an earlier failure */
    if (ferror(spool) || fseeko(spool, 0, SEEK_SET) != 0) return false;
    char buffer[1 << 14];
    for (size_t got = 0; (got = fread(buffer, 1, sizeof buffer, spool)) > 0;)
        fwrite(buffer, 1, got, stream);
    return fseeko(spool, 0, SEEK_END) == 0 && !ferror(spool);
}

moekit_status mk_trace_save(struct mk_trace *trace, moekit_error *error) {
    if (!trace->spool) return MOEKIT_OK;
    struct mk_atomic_file file;
    MK_TRY(locate(&file, trace->path, error)); /* another file may have taken the name by now */
    mk_lock_stream(trace->spool);
    moekit_status status = mk_write_file(trace->path, copy_spool, trace, error);
    mk_unlock_stream(trace->spool);
    return status;
}

void mk_trace_close(struct mk_trace *trace) {
    if (trace->spool) fclose(trace->spool);
    free(trace->declared);
    free(trace->path);
}

/* Makes room for one more item. The capacity is the next power of two. */
static void *grown(void *items, int64_t count, size_t item_bytes) {
    return count & (count - 1) ? items : realloc(items, mk_max(1, 2 * count) * item_bytes);
}

static moekit_status read_layer(json_object *record, struct mk_recording *recording,
                                moekit_error *error) {
    if (recording->layer_count == MOST_LAYERS)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "past the limit of %d layers", MOST_LAYERS);
    struct mk_layer_shape *layers =
        grown(recording->layers, recording->layer_count, sizeof *layers);
    if (!layers) return mk_fail_memory(error, "a trace");
    recording->layers = layers;
    return mk_records_shape(record, &layers[recording->layer_count++], error);
}

static moekit_status read_ids(json_object *list, int64_t experts, struct mk_trace_call *call,
                              moekit_error *error) {
    int64_t count = mk_json_length(list);
    call->top_k = count / call->tokens;
    if (!json_object_is_type(list, json_type_array) || count % call->tokens ||
        call->top_k > MOEKIT_MAX_TOP_K)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "'ids' wants a list with as many for each of %" PRId64 " tokens, %d at most",
                       call->tokens, MOEKIT_MAX_TOP_K);
    int32_t *ids = malloc((count + 1) * sizeof *ids);
    call->ids = ids;
    if (!ids) return mk_fail_memory(error, "a trace");
    for (int64_t i = 0; i < count; i++) {
        int64_t id = 0;
        MK_TRY(mk_records_integer(json_object_array_get_idx(list, i), "ids", -1, experts - 1, &id,
                                  error));
        ids[i] = (int32_t)id;
    }
    return MOEKIT_OK;
}

static moekit_status read_call(json_object *record, struct mk_recording *recording,
                               moekit_error *error) {
    if (!recording->layer_count)
        return mk_fail(error, MOEKIT_ERR_FORMAT, "a call comes before any layer is declared");
    struct mk_trace_call *calls = grown(recording->calls, recording->call_count, sizeof *calls);
    if (!calls) return mk_fail_memory(error, "a trace");
    recording->calls = calls;
    struct mk_trace_call *call = &calls[recording->call_count++];
    json_object *shared = mk_json_member(record, "shared");
    *call = (struct mk_trace_call){.shared = json_object_get_boolean(shared)};
    MK_TRY(mk_records_integer(mk_json_member(record, "layer"), "layer", 0,
                              recording->layer_count - 1, &call->layer, error));
    MK_TRY(mk_records_integer(mk_json_member(record, "tokens"), "tokens", 1, MOST_TOKENS,
                              &call->tokens, error));
    const struct mk_layer_shape *layer = &recording->layers[call->layer];
    if (shared && !json_object_is_type(shared, json_type_boolean))
        return mk_fail(error, MOEKIT_ERR_FORMAT, "'shared' wants true or false");
    if (call->shared && !layer->bytes[1])
        return mk_fail(error, MOEKIT_ERR_FORMAT, "this call's layer has no shared expert");
    return read_ids(mk_json_member(record, "ids"), layer->experts, call, error);
}

static moekit_status read_record(json_object *record, void *context, moekit_error *error) {
    /* A line may have unknown keys, and those may be keys of another kind of line. */
    bool is_call = mk_json_member(record, "ids") && mk_json_member(record, "layer");
    if (is_call) return read_call(record, context, error);
    if (mk_json_member(record, "experts")) return read_layer(record, context, error);
    if (mk_json_member(record, "format"))
        return mk_fail(error, MOEKIT_ERR_FORMAT, "a second trace begins here; a file holds one");
    return read_call(record, context, error); /* which names the key that is missing */
}

moekit_status mk_recording_read(struct mk_recording *recording, const char *path,
                                moekit_error *error) {
    *recording = (struct mk_recording){0};
    return mk_records_read(path, format, VERSION, read_record, recording, error);
}

void mk_recording_free(struct mk_recording *recording) {
    for (int64_t i = 0; i < recording->call_count; i++) free((void *)recording->calls[i].ids);
    free(recording->calls);
    free(recording->layers);
}
