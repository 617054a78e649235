#include "cache/profile.h"

#include "base/numbers.h"
#include "cache/records.h"
#include "os/atomic_file.h"
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static const char format[] = "moekit-profile";
enum { VERSION = 1 };

/* Past this many tokens the counts are halved, so that a profile follows a change of habits. */
enum { MOST_TOKENS = 1 << 20 };

moekit_status mk_profile_find(struct mk_profile *profile, const struct mk_layer_shape *shape,
                              struct mk_profile_layer **layer, moekit_error *error) {
    struct mk_profile_layer **place = &profile->layers;
    while (*place && (*place)->shape.index < shape->index) place = &(*place)->next;
    if (!*place || (*place)->shape.index > shape->index) {
        int64_t count = shape->experts + 1;
        struct mk_profile_layer *added = calloc(1, sizeof *added + count * (sizeof(int64_t) + 1));
        if (!added) return mk_fail_memory(error, "a profile");
        int64_t *uses = (int64_t *)(added + 1);
        *added = (struct mk_profile_layer){*shape, 0, uses, (bool *)(uses + count), *place};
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

void mk_profile_observe(struct mk_profile_layer *layer, const struct mk_demand *demands,
                        int64_t count, int64_t tokens) {
    if (!layer) return;
    layer->tokens += tokens;
    for (int64_t i = 0; i < count; i++) layer->uses[demands[i].expert] += demands[i].tokens;
    if (layer->tokens <= MOST_TOKENS) return;
    layer->tokens /= 2;
    for (int64_t e = 0; e <= layer->shape.experts; e++) layer->uses[e] /= 2;
}

static moekit_status read_layer(json_object *record, void *context, moekit_error *error) {
    const int64_t most = (int64_t)1 << 50;
    struct mk_layer_shape shape;
    MK_TRY(mk_records_shape(record, &shape, error));
    struct mk_profile_layer *layer = NULL;
    MK_TRY(mk_profile_find(context, &shape, &layer, error));
    MK_TRY(mk_records_integer(mk_json_member(record, "tokens"), "tokens", 0, most, &layer->tokens,
                              error));
    json_object *uses = mk_json_member(record, "uses");
    MK_TRY(mk_check_equal("the length of 'uses'", mk_json_length(uses), "'experts' + 1",
                          shape.experts + 1, error));
    for (int64_t e = 0; e <= shape.experts; e++)
        MK_TRY(mk_records_integer(json_object_array_get_idx(uses, e), "uses", 0, most,
                                  &layer->uses[e], error));
    return MOEKIT_OK;
}

/* Marks the experts whose share is above `least`, and any equal to it that `room` still holds.
 * Returns what is left of the room, which may be negative. */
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

/* Floats that are not negative are ordered as their bits are. */
static void choose_warm(const struct mk_profile *profile, int64_t budget) {
    uint32_t low = 0;
    for (uint32_t high = mk_to_bits(INFINITY); low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (mark_warm(profile, mk_from_bits(middle), (double)budget) < 0) low = middle + 1;
        else high = middle;
    }
    mark_warm(profile, mk_from_bits(low), (double)budget);
}

moekit_status mk_profile_open(struct mk_profile *profile, const char *path, int64_t budget,
                              moekit_error *error) {
    MK_TRY(mk_output_path(path, &profile->path, error));
    if (access(path, F_OK) != 0 && errno == ENOENT) return MOEKIT_OK;
    MK_TRY(mk_records_read(path, format, VERSION, read_layer, profile, error));
    choose_warm(profile, budget);
    return MOEKIT_OK;
}

static bool write_profile(FILE *stream, const void *context) {
    const struct mk_profile *profile = context;
    mk_records_begin(stream, format, VERSION);
    for (const struct mk_profile_layer *layer = profile->layers; layer; layer = layer->next) {
        mk_records_begin_shape(stream, &layer->shape);
        fprintf(stream, ",\"tokens\":%" PRId64 ",\"uses\":[", layer->tokens);
        for (int64_t e = 0; e <= layer->shape.experts; e++)
            fprintf(stream, "%s%" PRId64, e ? "," : "", layer->uses[e]);
        fputs("]}\n", stream);
    }
    return true;
}

moekit_status mk_profile_save(const struct mk_profile *profile, moekit_error *error) {
    return profile->path ? mk_write_file(profile->path, write_profile, profile, error) : MOEKIT_OK;
}

void mk_profile_close(struct mk_profile *profile) {
    while (profile->layers) {
        struct mk_profile_layer *layer = profile->layers;
        profile->layers = layer->next;
        free(layer);
    }
    free(profile->path);
}
