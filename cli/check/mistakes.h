/* The usual mistakes in an MoE layer, each tried by making it on purpose. */
#ifndef MK_CLI_CHECK_MISTAKES_H
#define MK_CLI_CHECK_MISTAKES_H

#include "check/comparison.h"

struct diagnosis {
    const char *key, *text; /* NULL if no usual mistake explains the difference */
    double before, after;   /* the median error of the worst tokens, without and with the mistake */
};

moekit_status diagnose(struct comparison *comparison, struct diagnosis *diagnosis,
                       moekit_error *error);

#endif
