/* Each group has a vector lane of its own. No sum crosses lanes, so the result does not depend on
 * how wide the compiler makes the vectors. */
#include "format/grid_search.h"

#include "base/numbers.h"
#include <float.h>
#include <stdbool.h>

enum { GROUP = MK_GRID_GROUP, LANES = MK_GRID_GROUPS, LARGEST_CODE = 15, REFINEMENTS = 2 };

/* No column counts for less than this part of its group's most important one. That keeps the sums
 * accurate in f32, and protects the columns that the calibration text hardly used. */
static const float least_importance = 1e-3F;

/* How many steps each end of a trial grid lies inside the group's range. */
static const float insets[] = {-0.5F, -0.25F, 0, 0.2F, 0.4F, 0.65F, 1};

/* The weights are shifted and scaled to run from 0 to 15. */
struct groups {
    float values[GROUP][LANES], importance[GROUP][LANES];
    float least[LANES], step[LANES];
    float total[LANES], sum[LANES]; /* of the importance, and of importance * value */
};

struct grids {
    float scale[LANES], minimum[LANES];
    float fit[LANES]; /* the squared error is a constant less this */
};

static void prepare_group(struct groups *groups, int g, const float *w, const float *importance) {
    float least = 0;
    float most = 0;
    float greatest = 0;
    for (int i = 0; i < GROUP; i++) {
        least = w[i] < least ? w[i] : least;
        most = w[i] > most ? w[i] : most;
        greatest = importance[i] > greatest ? importance[i] : greatest;
    }
    float step = (most - least) / LARGEST_CODE;
    groups->least[g] = least;
    groups->step[g] = step;
    groups->total[g] = groups->sum[g] = 0;
    for (int i = 0; i < GROUP; i++) {
        float value = step >= FLT_MIN ? (w[i] - least) / step : NAN;
        float share = greatest > 0 ? importance[i] / greatest + least_importance : 1;
        groups->values[i][g] = value;
        groups->importance[i][g] = share;
        groups->total[g] += share;
        groups->sum[g] += share * value;
    }
}

/* Rounds to the trial grids, fits new grids to those codes by weighted least squares, and keeps the
 * ones that beat the best so far. A lane with a NaN never does. */
static void try_grids(const struct groups *restrict groups, const struct grids *restrict trial,
                      struct grids *restrict best) {
    float inverse[LANES];
    float codes[LANES] = {0};
    float squares[LANES] = {0};
    float products[LANES] = {0};
    for (int g = 0; g < LANES; g++) inverse[g] = 1 / trial->scale[g];
    for (int i = 0; i < GROUP; i++)
#pragma omp simd
        for (int g = 0; g < LANES; g++) {
            float code = (groups->values[i][g] - trial->minimum[g]) * inverse[g] + 0.5F;
            code = code > 0 ? code : 0;
            code = (float)(int32_t)(code < LARGEST_CODE ? code : LARGEST_CODE);
            float weighted = code * groups->importance[i][g];
            codes[g] += weighted;
            squares[g] += weighted * code;
            products[g] += weighted * groups->values[i][g];
        }
    for (int g = 0; g < LANES; g++) {
        float mean_code = codes[g] / groups->total[g];
        float covariance = products[g] - mean_code * groups->sum[g];
        float scale = covariance / (squares[g] - mean_code * codes[g]);
        float minimum = groups->sum[g] / groups->total[g] - scale * mean_code;
        float fit = scale * covariance;
        /* The layout stores no minimum above zero. */
        bool usable = scale > 0 && groups->least[g] + minimum * groups->step[g] <= 0;
        if (!(usable && fit > best->fit[g] && fit < INFINITY)) continue;
        best->scale[g] = scale;
        best->minimum[g] = minimum;
        best->fit[g] = fit;
    }
}

void mk_search_grids(const float *weights, const float *importance, float scales[MK_GRID_GROUPS],
                     float depths[MK_GRID_GROUPS]) {
    struct groups groups;
    struct grids best = {0};
    for (int64_t g = 0; g < LANES; g++) {
        prepare_group(&groups, (int)g, weights + g * GROUP, importance + g * GROUP);
        best.scale[g] = 1;
    }
    struct grids trial = {0};
    for (int low = 0; low < MK_COUNT(insets); low++)
        for (int high = 0; high < MK_COUNT(insets); high++) {
            for (int g = 0; g < LANES; g++) {
                trial.minimum[g] = insets[low];
                trial.scale[g] = (LARGEST_CODE - insets[low] - insets[high]) / LARGEST_CODE;
            }
            try_grids(&groups, &trial, &best);
        }
    for (int round = 0; round < REFINEMENTS; round++) {
        trial = best;
        try_grids(&groups, &trial, &best);
    }
    for (int g = 0; g < LANES; g++) {
        if (best.fit[g] == 0) continue;
        scales[g] = best.scale[g] * groups.step[g];
        depths[g] = fabsf(groups.least[g] + best.minimum[g] * groups.step[g]);
    }
}
