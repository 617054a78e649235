#ifndef MK_CLUSTER_CHECKSUM_H
#define MK_CLUSTER_CHECKSUM_H

#include "store/checksum.h"

/* For the few values by which ranks compare their layers. `data` may be NULL. */
static inline uint64_t mk_add_to_checksum(uint64_t checksum, const void *data, int64_t bytes) {
    return data ? mk_checksum(data, bytes, checksum) : checksum;
}

#endif
