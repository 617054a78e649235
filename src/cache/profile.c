#include "cache/profile.h"

#include "base/numbers.h"
#include "cache/records.h"
#include "os/atomic_file.h"
#include <errno.h>
#include <stdlib.h>

static const char format[] = "moekit-profile";
enum { VERSION = 1 };

/* Past this many tokens the counts are halved, so that a profile follows a change of workload. */
enum { MOST_TOKENS = 1 << 20 };

moekit_status mk_profile_find(struct mk_profile *profile, const struct mk_layer_shape *shape,
                              struct mk_profile_layer **layer, moekit_error *error) {
    struct mk_profile_layer **place = &profile->layers;
    while (*place && (*place)->shape.index < shape->index) place = &(*place)->next;
    if (!*place || (*place)->shape.index > shape->index) {
        int64_t count = shape->experts + 1;
        struct mk_profile_layer *added =
            calloc(1, sizeof *added + count * (3 * sizeof(int64_t) + sizeof(bool)));
        if (!added) return mk_fail_memory(error, "a profile");
        int64_t *uses = (int64_t *)(added + 1);
        *added = (struct mk_profile_layer){.shape = *shape,
                                           .total.uses = uses,
                                           .unsaved.uses = uses + count,
                                           .saving.uses = uses + 2 * count,
                                           .warm = (bool *)(uses + 3 * count),
                                           .next = *place};
        *place = added;
    }
    if ((*place)->shape.experts != shape->experts)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the profile's layer %" PRId64 " has %" PRId64
                       " experts, but this one has %" PRId64 ": it belongs to another model",
                       profile->path, shape->index, (*place)->shape.experts, shape->experts);
    *layer = *place;
    (*layer)->shape = *shape;
    return MOEKIT_OK;
}

static void halve_if_large(struct mk_profile_counts *counts, int64_t experts) {
    if (counts->tokens <= MOST_TOKENS) return;
    counts->tokens /= 2;
    for (int64_t e = 0; e <= experts; e++) counts->uses[e] /= 2;
}

void mk_profile_observe(struct mk_profile_layer *layer, const struct mk_demand *demands,
                        int64_t count, int64_t tokens) {
    if (!layer) return;
    struct mk_profile_counts *both[] = {&layer->total, &layer->unsaved};
    for (int c = 0; c < MK_COUNT(both); c++) {
        both[c]->tokens += tokens;
        for (int64_t i = 0; i < count; i++) both[c]->uses[demands[i].expert] += demands[i].tokens;
        halve_if_large(both[c], layer->shape.experts);
    }
}

static moekit_status read_layer(json_object *record, void *context, moekit_error *error) {
    const int64_t most = (int64_t)1 << 50;
    struct mk_layer_shape shape;
    MK_TRY(mk_records_shape(record, &shape, error));
    struct mk_profile_layer *layer = NULL;
    MK_TRY(mk_profile_find(context, &shape, &layer, error));
    layer->from_file = true;
    MK_TRY(mk_records_integer(mk_json_member(record, "tokens"), "tokens", 0, most,
                              &layer->total.tokens, error));
    json_object *uses = mk_json_member(record, "uses");
    MK_TRY(mk_check_equal("the length of 'uses'", mk_json_length(uses), "'experts' + 1",
                          shape.experts + 1, error));
    for (int64_t e = 0; e <= shape.experts; e++)
        MK_TRY(mk_records_integer(json_object_array_get_idx(uses, e), "uses", 0, most,
                                  &layer->total.uses[e], error));
    return MOEKIT_OK;
}

/* Marks the experts whose frequency is above `least`, then those equal to it that still fit in
 * `room` bytes. Returns the room that is left, which may be negative. */
static double mark_warm(const struct mk_profile *profile, float least, double room) {
    for (int ties = 0; ties < 2; ties++)
        for (struct mk_profile_layer *layer = profile->layers; layer; layer = layer->next)
            for (int64_t e = 0; e <= layer->shape.experts; e++) {
                float frequency = mk_profile_frequency(layer, e);
                double bytes = (double)layer->shape.bytes[e == layer->shape.experts];
                if (ties && (frequency != least || frequency == 0)) continue;
                layer->warm[e] = ties ? bytes <= room : frequency > least;
                if (layer->warm[e]) room -= bytes;
            }
    return room;
}

/* Bisects for the lowest frequency at which the marked experts fit. It searches over bit patterns,
 * which for floats that are not negative have the same order as the values. */
static void choose_warm(const struct mk_profile *profile, int64_t budget) {
    uint32_t low = 0;
    for (uint32_t high = mk_to_bits(INFINITY); low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (mark_warm(profile, mk_from_bits(middle), (double)budget) < 0) low = middle + 1;
        else high = middle;
    }
    mark_warm(profile, mk_from_bits(low), (double)budget);
}

static moekit_status read_if_it_exists(struct mk_profile *profile, const char *path,
                                       moekit_error *error) {
    struct mk_file_info info;
    if (!mk_path_info(path, &info) && errno == ENOENT) return MOEKIT_OK;
    return mk_records_read(path, format, VERSION, read_layer, profile, error);
}

moekit_status mk_profile_open(struct mk_profile *profile, const char *path, int64_t budget,
                              moekit_error *error) {
    MK_TRY(mk_output_path(path, &profile->path, error));
    MK_TRY(read_if_it_exists(profile, path, error));
    choose_warm(profile, budget);
    return MOEKIT_OK;
}

static bool write_profile(FILE *stream, const void *context) {
    const struct mk_profile *profile = context;
    mk_records_begin(stream, format, VERSION);
    for (const struct mk_profile_layer *layer = profile->layers; layer; layer = layer->next) {
        mk_records_begin_shape(stream, &layer->shape);
        fprintf(stream, ",\"tokens\":%" PRId64 ",\"uses\":[", layer->total.tokens);
        for (int64_t e = 0; e <= layer->shape.experts; e++)
            fprintf(stream, "%s%" PRId64, e ? "," : "", layer->total.uses[e]);
        fputs("]}\n", stream);
    }
    return true;
}

static void add(struct mk_profile_counts *sum, const struct mk_profile_counts *more,
                int64_t experts) {
    sum->tokens += more->tokens;
    for (int64_t e = 0; e <= experts; e++) sum->uses[e] += more->uses[e];
}

static void clear(struct mk_profile_counts *counts, int64_t experts) {
    counts->tokens = 0;
    memset(counts->uses, 0, (experts + 1) * sizeof *counts->uses);
}

/* Adds this run's unsaved counts to `stored`, which was just read from the file. */
static moekit_status merge(struct mk_profile *profile, struct mk_profile *stored,
                           moekit_error *error) {
    for (struct mk_profile_layer *layer = profile->layers; layer; layer = layer->next) {
        int64_t experts = layer->shape.experts;
        struct mk_profile_layer *sum = NULL;
        MK_TRY(mk_profile_find(stored, &layer->shape, &sum, error));
        add(&layer->saving, &layer->unsaved, experts);
        clear(&layer->unsaved, experts);
        /* If the file has lost this layer, or was deleted, it gets everything that is known. */
        add(&sum->total, sum->from_file ? &layer->saving : &layer->total, experts);
        if (layer->saving.tokens) halve_if_large(&sum->total, experts);
    }
    return MOEKIT_OK;
}

static void free_layers(struct mk_profile *profile) {
    while (profile->layers) {
        struct mk_profile_layer *layer = profile->layers;
        profile->layers = layer->next;
        free(layer);
    }
}

static moekit_status update_file(struct mk_profile *profile, struct mk_profile *stored,
                                 pthread_mutex_t *lock, moekit_error *error) {
    MK_TRY(read_if_it_exists(stored, profile->path, error));
    pthread_mutex_lock(lock);
    moekit_status status = merge(profile, stored, error);
    pthread_mutex_unlock(lock);
    MK_TRY(status);
    MK_TRY(mk_write_file(profile->path, write_profile, stored, error));
    pthread_mutex_lock(lock);
    for (struct mk_profile_layer *layer = profile->layers; layer; layer = layer->next)
        clear(&layer->saving, layer->shape.experts);
    pthread_mutex_unlock(lock);
    return MOEKIT_OK;
}

moekit_status mk_profile_save(struct mk_profile *profile, pthread_mutex_t *lock,
                              moekit_error *error) {
    if (!profile->path) return MOEKIT_OK;
    struct mk_profile stored = {.path = profile->path};
    struct mk_file_lock file_lock;
    mk_file_lock(&file_lock, profile->path);
    moekit_status status = update_file(profile, &stored, lock, error);
    mk_file_unlock(&file_lock);
    free_layers(&stored);
    return status;
}

void mk_profile_close(struct mk_profile *profile) {
    free_layers(profile);
    free(profile->path);
}
