#include "format/quantize.h"

#include "format/format.h"
#include "format/grid_search.h"
#include <float.h>

enum { GROUP = MK_GRID_GROUP, GROUPS = MK_GRID_GROUPS };

const char *const mk_quantize_names[] = {"none", "int8", "int4", NULL};
const char *const mk_codebooks_names[] = {"auto", "indices", "expanded", NULL};

/* This takes 8.5 bits per weight. The scales are bf16, because f16 could underflow. */
static const struct mk_layout int8_layout = {
    .values = MK_SIGNED, .bits = 8, .group = GROUP, .scaling = MK_SCALE_BF16, .unit = 1};

/* This takes 4.625 bits per weight. */
static const struct mk_layout int4_layout = {MK_PLAIN_CODES(4), .group = GROUP,
                                             .scaling = MK_SCALE_SUB_U8,
                                             .offset = MK_OFFSET_MINIMUM, .unit = 1};

const struct mk_layout *mk_quantized_layout(const struct mk_layout *stored, moekit_quantize to) {
    if (to == MOEKIT_QUANTIZE_NONE) return NULL;
    const struct mk_layout *layout = to == MOEKIT_QUANTIZE_INT8 ? &int8_layout : &int4_layout;
    return mk_is_integer(stored) && stored->bits <= layout->bits ? NULL : layout;
}

struct interval {
    float least, most; /* zero lies between them; both are NaN if a weight is not finite */
};

static struct interval interval_of(const float *w) {
    float least = 0;
    float most = 0;
    float poison = 0;
#pragma omp simd reduction(min : least) reduction(max : most) reduction(+ : poison)
    for (int i = 0; i < GROUP; i++) {
        least = w[i] < least ? w[i] : least;
        most = w[i] > most ? w[i] : most;
        poison += w[i] * 0;
    }
    return (struct interval){least + poison, most + poison};
}

struct grid {
    float scale, minimum;
};

/* Rounds a group to the nearest codes from 0 to `largest`. NaN gives 0. */
static void round_to_grid(const float *restrict w, struct grid grid, float largest,
                          int32_t *restrict codes) {
    float inverse = grid.scale >= FLT_MIN ? 1 / grid.scale : 0;
    for (int i = 0; i < GROUP; i++) {
        float code = (w[i] - grid.minimum) * inverse + 0.5F;
        code = code > 0 ? code : 0;
        codes[i] = (int32_t)(code < largest ? code : largest);
    }
}

static void quantize_int8(const float *w, uint8_t *codes, uint8_t *scale) {
    struct interval range = interval_of(w);
    uint16_t stored = mk_to_bf16((range.most > -range.least ? range.most : -range.least) / 127);
    float step = mk_from_bf16(stored);
    int32_t rounded[GROUP];
    round_to_grid(w, (struct grid){step, -127 * step}, 254, rounded);
    for (int i = 0; i < GROUP; i++) codes[i] = (uint8_t)(rounded[i] - 127);
    memcpy(scale, &stored, sizeof stored);
}

/* Rounds with the scale and minimum that span the weights, then fits better ones to those codes by
 * least squares. */
static struct grid fit_int4(const float *w) {
    struct interval range = interval_of(w);
    struct grid grid = {(range.most - range.least) / 15, range.least};
    int32_t codes[GROUP];
    round_to_grid(w, grid, 15, codes);
    float sum = 0;
    float code_sum = 0;
    float squares = 0;
    float products = 0;
#pragma omp simd reduction(+ : sum, code_sum, squares, products)
    for (int i = 0; i < GROUP; i++) {
        float code = (float)codes[i];
        sum += w[i];
        code_sum += code;
        squares += code * code;
        products += code * w[i];
    }
    float spread = GROUP * squares - code_sum * code_sum;
    float scale = spread > 0 ? (GROUP * products - code_sum * sum) / spread : 0;
    float minimum = (sum - scale * code_sum) / GROUP;
    return scale > 0 && minimum <= 0 ? (struct grid){scale, minimum} : grid;
}

/* Stores GROUPS values that are not negative as one f16 times a byte each, and replaces the values
 * with what was stored. */
static uint16_t to_two_levels(float values[GROUPS], uint8_t bytes[GROUPS]) {
    float most = 0;
    for (int i = 0; i < GROUPS; i++) most = values[i] > most || isnan(values[i]) ? values[i] : most;
    uint16_t half = mk_to_f16_upward(most / 255);
    float unit = mk_from_f16(half);
    for (int i = 0; i < GROUPS; i++) {
        bytes[i] = unit > 0 && isfinite(unit) ? (uint8_t)lrintf(values[i] / unit) : 0;
        values[i] = unit * (float)bytes[i];
    }
    return half;
}

/* Each column takes over a part of the mean error that the columns before it have left. This is
 * GPTQ's rule, for inputs whose second moments are a diagonal plus the means' outer product. */
void mk_importance_complete(const struct mk_importance *importance, int64_t columns) {
    double later = 1; /* how cheaply the later columns could cancel an error instead */
    for (int64_t i = columns - 1; importance->means && i >= 0; i--) {
        double mean = importance->means[i];
        double variance = importance->variances[i];
        if (!(variance > 0)) continue;
        importance->gains[i] = (float)(mean / (variance * later + mean * mean));
        later += mean * mean / variance;
    }
}

/* A row on its way to int4. */
struct progress {
    const struct mk_importance *importance;
    int64_t column;   /* of the next super-block */
    float mean_error; /* the sum of mean * error so far */
};

static void round_against_error(const float *w, struct grid grid, int64_t column,
                                struct progress *progress, int32_t *codes) {
    const float *means = progress->importance->means + column;
    const float *gains = progress->importance->gains + column;
    float inverse = grid.scale >= FLT_MIN ? 1 / grid.scale : 0;
    float error = progress->mean_error;
    for (int i = 0; i < GROUP; i++) {
        float code = (w[i] - grid.minimum) * inverse + 0.5F - gains[i] * inverse * error;
        code = code > 0 ? code : 0;
        codes[i] = (int32_t)(code < 15 ? code : 15);
        error += means[i] * (grid.minimum - w[i]) + means[i] * grid.scale * (float)codes[i];
    }
    progress->mean_error = isfinite(error) ? error : 0;
}

static void quantize_int4(const float *w, struct progress *progress, const struct mk_row *out) {
    const struct mk_importance *importance = progress->importance;
    float scales[GROUPS];
    float depths[GROUPS];
    for (int64_t g = 0; g < GROUPS; g++) {
        struct grid grid = fit_int4(w + g * GROUP);
        scales[g] = grid.scale;
        depths[g] = fabsf(grid.minimum);
    }
    if (importance) mk_search_grids(w, importance->variances + progress->column, scales, depths);
    out->super_scales[0] = to_two_levels(scales, out->scales);
    out->super_scales[1] = to_two_levels(depths, out->offsets);
    for (int64_t g = 0; g < GROUPS; g++) {
        int32_t codes[GROUP];
        struct grid grid = {scales[g], -depths[g]};
        if (importance && importance->means)
            round_against_error(w + g * GROUP, grid, progress->column + g * GROUP, progress, codes);
        else round_to_grid(w + g * GROUP, grid, 15, codes);
        for (int i = 0; i < GROUP; i++) out->codes[g * GROUP + i] = (uint8_t)codes[i];
    }
    progress->column += MK_SUPERBLOCK;
}

void mk_quantize_row(const struct mk_layout *layout, const float *weights,
                     const struct mk_importance *importance, int64_t columns,
                     const struct mk_row *out) {
    if (layout->bits == 8) {
        for (int64_t i = 0; i < columns; i += GROUP)
            quantize_int8(weights + i, out->codes + i, out->scales + i / GROUP * 2);
        return;
    }
    struct progress progress = {.importance = importance};
    for (int64_t i = 0; i < columns; i += MK_SUPERBLOCK)
        quantize_int4(weights + i, &progress,
                      &(struct mk_row){out->codes + i, out->scales + i / GROUP,
                                       out->offsets + i / GROUP,
                                       out->super_scales + i / MK_SUPERBLOCK * 2});
}
