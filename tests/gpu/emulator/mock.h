/* A libcuda that keeps books, can fail any call, and runs kernels on the emulator.
 *
 * MOEKIT_EMULATED_CAPABILITY is the card's compute capability, 90 by default, and
 * MOEKIT_EMULATED_SEED shuffles the order of its blocks and warps. */
#ifndef MK_TESTS_EMULATOR_MOCK_H
#define MK_TESTS_EMULATOR_MOCK_H

#include <stdbool.h>

enum { MOCK_LAUNCH_FAILED = 719 };

struct mock {
    int capability;   /* 0 for the environment's */
    int calls;        /* that could have been made to fail */
    int failing_call; /* counted from 1 */
    unsigned failure;
    bool capturing;

    int launches, uncapturable;     /* the second: allocations, frees, copies and waits */
    int buffers, modules, contexts; /* that are held */
    int pushes, relaxed; /* contexts that are current, and threads in relaxed capture mode */
    int mistakes;        /* such as a call with no context current */
    void *stream;        /* of the last launch */
};

extern struct mock mock;

#endif
