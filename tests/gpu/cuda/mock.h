/* A libcuda that keeps books and runs no kernel. For one thread. */
#ifndef MK_TESTS_CUDA_MOCK_H
#define MK_TESTS_CUDA_MOCK_H

#include <stdbool.h>

struct mock {
    int calls;        /* that could have been made to fail */
    int failing_call; /* counted from 1 */
    unsigned failure;
    bool capturing;
    int mode; /* of capture, for this thread */

    int launches, uncapturable;            /* the second: allocations, frees, copies and waits */
    int buffers, modules, contexts, depth; /* that are held, and how many pushes are open */
    int mistakes;                          /* such as a call with no context current */
    void *stream;                          /* of the last launch */
};

extern struct mock mock;

#endif
