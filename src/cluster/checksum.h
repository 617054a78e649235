#ifndef MK_CLUSTER_CHECKSUM_H
#define MK_CLUSTER_CHECKSUM_H

#include <stdint.h>

/* FNV-1a, for the few values by which ranks compare their layers. `data` may be NULL. */
static inline uint64_t mk_add_to_checksum(uint64_t checksum, const void *data, int64_t bytes) {
    for (int64_t i = 0; data && i < bytes; i++)
        checksum = (checksum ^ ((const uint8_t *)data)[i]) * 0x100000001B3U;
    return checksum;
}

#endif
