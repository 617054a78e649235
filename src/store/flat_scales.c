#include "store/flat_scales.h"

#include "base/numbers.h"

/* Decoded scales, from `first` up to `end`. They are read in runs, and only forwards. */
enum { RUN = 1024 };
struct run {
    int64_t first, end;
    float scales[RUN];
};

static moekit_status read_items(struct mk_place place, int64_t first, int64_t count, int64_t bytes,
                                void *out, moekit_error *error) {
    return mk_file_read(place.file, place.offset + first * bytes, count * bytes, out, error);
}

static moekit_status read_run(const struct mk_flat_scales *flat, const float *map, struct run *run,
                              moekit_error *error) {
    int64_t count = run->end - run->first;
    if (!flat->nested_group)
        return read_items(flat->scales, run->first, count, sizeof(float), run->scales, error);
    uint8_t bytes[RUN];
    float nested[RUN];
    int64_t first_group = run->first / flat->nested_group;
    int64_t groups = (run->end - 1) / flat->nested_group + 1 - first_group;
    MK_TRY(read_items(flat->scales, run->first, count, 1, bytes, error));
    MK_TRY(read_items(flat->nested_scales, first_group, groups, sizeof(float), nested, error));
    for (int64_t i = 0; i < count; i++) {
        float product = map[bytes[i]] * nested[(run->first + i) / flat->nested_group - first_group];
        run->scales[i] = product + flat->offset;
    }
    return MOEKIT_OK;
}

moekit_status mk_read_flat_scales(const struct mk_flat_scales *flat, const moekit_matrix *matrix,
                                  int64_t start, float *scales, moekit_error *error) {
    float map[MK_SCALE_MAP_ENTRIES];
    if (flat->nested_group)
        MK_TRY(read_items(flat->map, 0, MK_SCALE_MAP_ENTRIES, sizeof(float), map, error));
    int64_t first = 2 * (start - flat->origin);
    int64_t row_step = 2 * matrix->weights.row_stride;
    int64_t end = mk_ceil_div(first + (matrix->rows - 1) * row_step + matrix->columns, flat->group);
    struct run run = {0};
    for (int64_t row = 0; row < matrix->rows; row++)
        for (int64_t column = 0; column < matrix->columns; column += matrix->group_columns) {
            int64_t index = (first + row * row_step + column) / flat->group;
            if (index >= run.end) {
                run.first = index;
                run.end = mk_min(index + RUN, end);
                MK_TRY(read_run(flat, map, &run, error));
            }
            *scales++ = run.scales[index - run.first];
        }
    return MOEKIT_OK;
}
