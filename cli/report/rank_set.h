/* A set of small numbers that finds its least quickly: a bit for each, and above every 64 bits one
 * that says whether any is set. */
#ifndef MK_CLI_REPORT_RANK_SET_H
#define MK_CLI_REPORT_RANK_SET_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { RANK_SET_LEVELS = 5, RANK_SET_CAPACITY = 1 << 6 * RANK_SET_LEVELS };

struct rank_set {
    uint64_t *levels[RANK_SET_LEVELS]; /* the finest first */
};

/* For ranks below `count`. Free the set whether this succeeds or not. */
static inline bool rank_set_make(struct rank_set *set, int64_t count) {
    bool made = true;
    for (int level = 0; level < RANK_SET_LEVELS; level++) {
        count /= 64;
        set->levels[level] = calloc(count + 1, sizeof(uint64_t));
        made = made && set->levels[level];
    }
    return made;
}

static inline void rank_set_free(struct rank_set *set) {
    for (int level = 0; level < RANK_SET_LEVELS; level++) free(set->levels[level]);
}

static inline void rank_set_add(struct rank_set *set, uint32_t rank) {
    for (int level = 0; level < RANK_SET_LEVELS; level++, rank /= 64)
        set->levels[level][rank / 64] |= (uint64_t)1 << rank % 64;
}

static inline void rank_set_remove(struct rank_set *set, uint32_t rank) {
    for (int level = 0; level < RANK_SET_LEVELS; level++, rank /= 64) {
        set->levels[level][rank / 64] &= ~((uint64_t)1 << rank % 64);
        if (set->levels[level][rank / 64]) return;
    }
}

/* -1 if the set is empty. */
static inline int32_t rank_set_least(const struct rank_set *set) {
    if (!set->levels[RANK_SET_LEVELS - 1][0]) return -1;
    int32_t rank = 0;
    for (int level = RANK_SET_LEVELS - 1; level >= 0; level--)
        rank = rank * 64 + __builtin_ctzll(set->levels[level][rank]);
    return rank;
}

#endif
