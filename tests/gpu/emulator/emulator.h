/* What the mock driver asks of the emulator. The caller keeps other threads away. */
#ifndef MK_TESTS_EMULATOR_EMULATOR_H
#define MK_TESTS_EMULATOR_EMULATOR_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

const void *emulator_find_kernel(const char *name); /* or NULL */

/* The kernel runs by the next emulator_finish() at the latest. */
void emulator_launch(const void *kernel, int blocks, int threads, int shared_bytes, bool overlaps,
                     void **parameters);

/* Gives NULL, or the first thing that a kernel did wrong since the last call. */
const char *emulator_finish(void);

void emulator_seed(unsigned seed);

/* Plants a fault: the wrapper of this name does nothing from now on. NULL mends it. */
void emulator_leave_out(const char *wrapper);

#ifdef __cplusplus
}
#endif
#endif
