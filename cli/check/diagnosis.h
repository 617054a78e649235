/* Looks for the one usual mistake that explains a comparison's errors. */
#ifndef MK_CLI_CHECK_DIAGNOSIS_H
#define MK_CLI_CHECK_DIAGNOSIS_H

#include "check/comparison.h"

struct diagnosis {
    const char *key; /* NULL if no usual mistake explains the difference */
    char text[160];
    double factor;        /* NaN unless the mistake is a constant factor */
    double before, after; /* the median error of sampled tokens, without and with the mistake */
};

moekit_status diagnose(const struct comparison *comparison, struct diagnosis *diagnosis,
                       moekit_error *error);

/* Lists the mistakes that diagnose() can name, for --help. */
void print_mistakes(void);

#endif
