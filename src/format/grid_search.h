/* Calibrated int4: the search for each group's grid of 16 evenly spaced values. */
#ifndef MK_FORMAT_GRID_SEARCH_H
#define MK_FORMAT_GRID_SEARCH_H

#include "format/constants.h"

enum { MK_GRID_GROUP = 32, MK_GRID_GROUPS = MK_SUPERBLOCK / MK_GRID_GROUP };

/* Finds the grids of a super-block's groups that have the least squared error, where each column's
 * error counts as much as its importance. A grid's values are scale * code - depth. A group that is
 * all zeros or not finite keeps the grid that it has. */
void mk_search_grids(const float *weights, const float *importance, float scales[MK_GRID_GROUPS],
                     float depths[MK_GRID_GROUPS]);

#endif
