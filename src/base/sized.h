/* Public structs begin with their size, so that a caller may be older or newer than the library. */
#ifndef MK_BASE_SIZED_H
#define MK_BASE_SIZED_H

#include "base/error.h"

/* Copies a caller's struct into the library's own, which has `size` bytes. Fields that the caller
 * lacks become zero, and fields that the library lacks must be zero. */
moekit_status mk_sized_read(void *ours, size_t size, const void *theirs, const char *name,
                            moekit_error *error);

/* Copies back a struct that mk_sized_read() accepted, as far as both sides know its fields. */
void mk_sized_write(void *theirs, const void *ours, size_t size);

/* The same for a struct that the caller only receives. A `size` of 0, as after `= {0}`, does not
 * say which release's struct it is, so it gets the fields that all releases have, and their size.
 */
#define MK_SIZED_FILL(type, theirs, ours)                                                          \
    mk_sized_fill(theirs, ours, sizeof(type), mk_first_size_##type)
void mk_sized_fill(void *theirs, const void *ours, size_t size, size_t first_size);

/* These structs' sizes in the release that introduced them. The numbers must never change. */
enum {
    mk_first_size_moekit_cache_counters = 88,
    mk_first_size_moekit_device_cache_counters = 104,
    mk_first_size_moekit_cluster_info = 64,
    mk_first_size_moekit_device_info = 216,
    mk_first_size_moekit_family_info = 56,
    mk_first_size_moekit_layer_info = 168,
    mk_first_size_moekit_mlp_parameter = 112,
    mk_first_size_moekit_mlp_spec = 64,
    mk_first_size_moekit_mpi_counters = 64,
    mk_first_size_moekit_pack_report = 48,
    mk_first_size_moekit_packed_info = 4120,
    mk_first_size_moekit_residual_info = 40,
};

#endif
