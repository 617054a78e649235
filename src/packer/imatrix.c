#include "packer/imatrix.h"

#include "base/numbers.h"
#include "checkpoint/bounds.h"
#include "checkpoint/foreign.h"
#include "checkpoint/gguf_header.h"
#include "os/file_window.h"
#include "store/checksum.h"
#include <stdlib.h>

#define SQUARES ".in_sum2"

static const char EXPECTED[] = "an importance matrix of llama.cpp's";

static moekit_status read_gguf(struct mk_imatrix *imatrix, moekit_error *error) {
    json_object *keys = NULL;
    moekit_status status = mk_gguf_read_header(&imatrix->file, &keys, &imatrix->entries, error);
    const char *type = mk_json_string(mk_json_member(keys, "general.type"));
    if (status == MOEKIT_OK && (!type || strcmp(type, "imatrix") != 0))
        status = mk_fail(error, MOEKIT_ERR_FORMAT, "%s: not %s: its general.type is not 'imatrix'",
                         imatrix->file.path, EXPECTED);
    json_object_put(keys);
    return status;
}

static moekit_status take(const struct mk_file *file, int64_t *position, int64_t bytes, void *out,
                          moekit_error *error) {
    *position += bytes;
    return mk_file_read(file, *position - bytes, bytes, out, error);
}

/* An entry is an int32 length, the name, an int32 number of calls, an int32 count, and the floats.
 */
static moekit_status read_legacy_entry(struct mk_imatrix *imatrix, int64_t *position,
                                       moekit_error *error) {
    const struct mk_file *file = &imatrix->file;
    char name[MK_MAX_NAME_BYTES + sizeof SQUARES];
    int32_t length = 0;
    int32_t calls_and_count[2];
    MK_TRY(take(file, position, sizeof length, &length, error));
    if (length < 1 || length > MK_MAX_NAME_BYTES) return mk_fail_foreign(file, EXPECTED, error);
    MK_TRY(take(file, position, length, name, error));
    memcpy(name + length, SQUARES, sizeof SQUARES);
    MK_TRY(take(file, position, sizeof calls_and_count, calls_and_count, error));
    int64_t count = calls_and_count[1];
    if (count < 0) return mk_fail_foreign(file, EXPECTED, error);
    struct mk_tensor entry = {name, file, *position, count * 4, .format = MOEKIT_F32};
    MK_TRY(mk_tensor_set_shape(&entry, &count, 1, error));
    *position += entry.bytes;
    return count ? mk_tensors_add(&imatrix->entries, &entry, error) : MOEKIT_OK;
}

/* The number of entries comes first. What follows them is not needed. */
static moekit_status read_legacy(struct mk_imatrix *imatrix, int64_t entries, moekit_error *error) {
    if (entries < 1 || entries > MK_MAX_TENSORS)
        return mk_fail_foreign(&imatrix->file, EXPECTED, error);
    int64_t position = sizeof(int32_t);
    for (int64_t i = 0; i < entries; i++) MK_TRY(read_legacy_entry(imatrix, &position, error));
    return mk_tensors_place(&imatrix->entries, 0, 0, error);
}

moekit_status mk_imatrix_open(struct mk_imatrix *imatrix, const char *path, moekit_error *error) {
    const struct mk_file *file = &imatrix->file;
    MK_TRY(mk_file_open(&imatrix->file, path, error));
    char start[4] = {0};
    MK_TRY(mk_file_read(file, 0, mk_min(file->bytes, sizeof start), start, error));
    MK_TRY(memcmp(start, "GGUF", sizeof start) == 0
               ? read_gguf(imatrix, error)
               : read_legacy(imatrix, mk_load_u32(start), error));
    struct mk_file_window window = {0};
    moekit_status status =
        mk_checksum_range(&window, file, 0, file->bytes, &imatrix->checksum, error);
    mk_file_window_free(&window);
    return status;
}

void mk_imatrix_close(struct mk_imatrix *imatrix) {
    mk_tensors_free(&imatrix->entries);
    mk_file_close(&imatrix->file);
}

static moekit_status find_tensor(const struct mk_imatrix *imatrix, struct mk_imatrix_key key,
                                 const char *projection, const char *suffix,
                                 const struct mk_tensor **tensor, moekit_error *error) {
    char name[96];
    snprintf(name, sizeof name, "blk.%" PRId64 ".ffn_%s_%s.weight%s", key.layer, projection,
             key.shared ? "shexp" : "exps", suffix);
    const struct mk_tensor *found = *tensor = mk_tensors_find(&imatrix->entries, name);
    if (!found || (found->format == MOEKIT_F32 && found->elements == key.experts * key.columns &&
                   (found->ndim < 2 || found->shape[found->ndim - 1] == key.columns)))
        return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: '%s' is not %" PRId64 " x %" PRId64
                   " floats, so the importance matrix is of another model",
                   imatrix->file.path, name, key.experts, key.columns);
}

moekit_status mk_imatrix_find(const struct mk_imatrix *imatrix, struct mk_imatrix_key key,
                              struct mk_imatrix_entry *entry, moekit_error *error) {
    /* Gate and up read the same input, so either's entry serves, as does that of the two fused. */
    static const char *const names[][4] = {[MOEKIT_GATE] = {"gate", "gate_up", "up"},
                                           [MOEKIT_UP] = {"up", "gate_up", "gate"},
                                           [MOEKIT_DOWN] = {"down"}};
    *entry = (struct mk_imatrix_entry){0};
    for (const char *const *name = names[key.projection]; *name; name++) {
        MK_TRY(find_tensor(imatrix, key, *name, SQUARES, &entry->squares, error));
        if (!entry->squares) continue;
        MK_TRY(find_tensor(imatrix, key, *name, ".in_sum", &entry->sums, error));
        key.columns = 1;
        if (entry->sums) MK_TRY(find_tensor(imatrix, key, *name, ".counts", &entry->counts, error));
        if (!entry->counts) entry->sums = NULL;
        break;
    }
    return MOEKIT_OK;
}

static moekit_status read_row(const struct mk_tensor *tensor, int64_t expert, int64_t columns,
                              bool is_signed, float *values, moekit_error *error) {
    int64_t bytes = columns * (int64_t)sizeof *values;
    MK_TRY(mk_file_read(tensor->file, tensor->offset + expert * bytes, bytes, values, error));
    for (int64_t i = 0; i < columns; i++)
        if (!isfinite(values[i]) || (values[i] < 0 && !is_signed))
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: '%s' holds %g for expert %" PRId64 ", which is no sum of %s",
                           tensor->file->path, tensor->name, values[i], expert,
                           is_signed ? "inputs" : "squares");
    return MOEKIT_OK;
}

/* Turns the sums into means and variances, both for inputs that are sqrt(count) times as large.
 * Other text has other means, and few tokens give poor ones, so only a part of each is relied on.
 */
static void separate_means(const struct mk_importance *importance, int64_t columns, double count) {
    const double most_trust = 0.8;
    const double few_tokens = 16;
    double trust = most_trust * count / (count + few_tokens);
    for (int64_t i = 0; i < columns; i++) {
        double sum = importance->means[i];
        double square = trust * fmin(sum * sum / count, importance->variances[i]);
        importance->means[i] = (float)copysign(sqrt(square), sum);
        importance->variances[i] -= (float)square;
    }
}

moekit_status mk_imatrix_read(const struct mk_imatrix_entry *entry, int64_t expert, int64_t columns,
                              struct mk_importance *importance, bool *measured,
                              moekit_error *error) {
    int64_t padded = mk_round_up(columns, MK_SUPERBLOCK);
    float *values = calloc(3 * padded, sizeof *values);
    *importance = (struct mk_importance){.variances = values};
    *measured = false;
    if (!values) return mk_fail_memory(error, "a matrix's importance");
    if (entry->squares) MK_TRY(read_row(entry->squares, expert, columns, false, values, error));
    for (int64_t i = 0; i < columns; i++) *measured |= values[i] != values[0];
    for (int64_t i = 0; !*measured && i < columns; i++) values[i] = 1;
    if (!*measured || !entry->sums) return MOEKIT_OK;
    float count = 0;
    MK_TRY(read_row(entry->counts, expert, 1, false, &count, error));
    if (count < 1) return MOEKIT_OK;
    importance->means = values + padded;
    importance->gains = values + 2 * padded;
    MK_TRY(read_row(entry->sums, expert, columns, true, importance->means, error));
    separate_means(importance, columns, count);
    mk_importance_complete(importance, columns);
    return MOEKIT_OK;
}
