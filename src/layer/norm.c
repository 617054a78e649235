#include "layer/norm.h"

#include "base/vectors.h"
#include "kernels/training.h"
#include "store/reader.h"
#include "threads/parallel.h"
#include <stdlib.h>

moekit_status mk_norm_create(struct mk_norm *norm, const struct mk_norm_source *source,
                             int64_t width, bool in_place, moekit_error *error) {
    *norm = (struct mk_norm){0};
    if (!source->present) return MOEKIT_OK;
    const moekit_matrix *gain = &source->gain.matrix;
    *norm =
        (struct mk_norm){width,      source->epsilon,      source->gain_offset, source->gain_first,
                         gain->rows, .gain = gain->weights};
    if (!gain->rows || in_place) return MOEKIT_OK;
    norm->decoded = malloc(gain->rows * width * sizeof(float));
    if (!norm->decoded) return mk_fail_memory(error, "a norm's gain");
    norm->gain = (moekit_strided_view){norm->decoded, MOEKIT_F32, width * (int64_t)sizeof(float),
                                       sizeof(float)};
    return mk_read_floats(&source->gain, norm->decoded, error);
}

void mk_norm_free(struct mk_norm *norm) { free(norm->decoded); }

static void multiply_by_gain(const struct mk_norm *norm, int64_t expert, float *restrict v) {
    if (!norm->gain_rows) return;
    int64_t width = norm->width;
    int64_t row = mk_gain_row(norm, expert);
    float offset = norm->gain_offset;
    if (norm->decoded) {
        const float *gain = norm->decoded + row * width;
        for (int64_t i = 0; i < width; i++) v[i] *= offset + gain[i];
        return;
    }
    for (int64_t i = 0; i < width; i++)
        v[i] *= offset + mk_load_number(norm->gain.format, mk_view_at(&norm->gain, row, i));
}

void mk_norm_apply(const struct mk_norm *norm, int64_t expert, const float *v, float *out) {
    int64_t width = norm->width;
    if (out != v) memcpy(out, v, width * sizeof *v);
    if (norm->gain_first) multiply_by_gain(norm, expert, out);
    float inverse = mk_inverse_rms(out, width, norm->epsilon);
    for (int64_t i = 0; i < width; i++) out[i] *= inverse;
    if (!norm->gain_first) multiply_by_gain(norm, expert, out);
}

struct rows {
    const struct mk_norm *norm;
    const float *v;
    float *out;
};

static void apply_to_rows(const void *context, struct mk_range range) {
    const struct rows *rows = context;
    int64_t width = rows->norm->width;
    for (int64_t i = range.begin; i < range.end; i++)
        mk_norm_apply(rows->norm, 0, rows->v + i * width, rows->out + i * width);
}

void mk_norm_rows(const struct mk_norm *norm, int threads, const float *v, int64_t rows,
                  float *out) {
    mk_parallel(mk_threads_for_tokens(threads, rows), rows, apply_to_rows,
                &(struct rows){norm, v, out});
}

/* Takes `d` back through v * inverse, where the inverse depends on v too. */
static void through_scaling(const float *v, float inverse, int64_t width, float *d) {
    float along = (float)(mk_dot_in_double(d, v, width) / (double)width * inverse);
    for (int64_t i = 0; i < width; i++) d[i] = inverse * (d[i] - v[i] * inverse * along);
}

void mk_norm_backward(const struct mk_norm *norm, int64_t expert, const float *v, float *d,
                      float *dgain) {
    int64_t width = norm->width;
    if (norm->gain_first) {
        float *gained = memcpy(dgain, v, width * sizeof *v);
        multiply_by_gain(norm, expert, gained);
        through_scaling(gained, mk_inverse_rms(gained, width, norm->epsilon), width, d);
        for (int64_t i = 0; i < width; i++) dgain[i] = d[i] * v[i];
        multiply_by_gain(norm, expert, d);
        return;
    }
    float inverse = mk_inverse_rms(v, width, norm->epsilon);
    for (int64_t i = 0; i < width; i++) dgain[i] = d[i] * v[i] * inverse;
    multiply_by_gain(norm, expert, d);
    through_scaling(v, inverse, width, d);
}
