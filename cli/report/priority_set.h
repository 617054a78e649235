/* A set of priorities that finds its least quickly. It is a hierarchical bitmap: the first level
 * has a bit for each priority, and each further level a bit for each non-zero word of the one
 * below. */
#ifndef MK_CLI_REPORT_PRIORITY_SET_H
#define MK_CLI_REPORT_PRIORITY_SET_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { PRIORITY_SET_LEVELS = 5, PRIORITY_SET_CAPACITY = 1 << 6 * PRIORITY_SET_LEVELS };

struct priority_set {
    uint64_t *levels[PRIORITY_SET_LEVELS]; /* the finest first */
};

/* For priorities below `count`. Free the set whether this succeeds or not. */
static inline bool priority_set_make(struct priority_set *set, int64_t count) {
    bool made = true;
    for (int level = 0; level < PRIORITY_SET_LEVELS; level++) {
        count /= 64;
        set->levels[level] = calloc(count + 1, sizeof(uint64_t));
        made = made && set->levels[level];
    }
    return made;
}

static inline void priority_set_free(struct priority_set *set) {
    for (int level = 0; level < PRIORITY_SET_LEVELS; level++) free(set->levels[level]);
}

static inline void priority_set_add(struct priority_set *set, uint32_t priority) {
    for (int level = 0; level < PRIORITY_SET_LEVELS; level++, priority /= 64)
        set->levels[level][priority / 64] |= (uint64_t)1 << priority % 64;
}

static inline void priority_set_remove(struct priority_set *set, uint32_t priority) {
    for (int level = 0; level < PRIORITY_SET_LEVELS; level++, priority /= 64) {
        set->levels[level][priority / 64] &= ~((uint64_t)1 << priority % 64);
        if (set->levels[level][priority / 64]) return;
    }
}

/* -1 if the set is empty. */
static inline int32_t priority_set_least(const struct priority_set *set) {
    if (!set->levels[PRIORITY_SET_LEVELS - 1][0]) return -1;
    int32_t priority = 0;
    for (int level = PRIORITY_SET_LEVELS - 1; level >= 0; level--)
        priority = priority * 64 + __builtin_ctzll(set->levels[level][priority]);
    return priority;
}

#endif
