/* moekit's options as one word of a benchmark's command line. */
#ifndef MK_BENCH_CHOICES_H
#define MK_BENCH_CHOICES_H

#include <moekit/moekit.h>

/* Sets one option from `isa=NAME`, `precision=NAME` or `codebooks=NAME`. `options` may point into
 * the text afterwards. */
moekit_status choose_option(const char *text, moekit_options *options, moekit_error *error);

moekit_status find_precision(const char *name, moekit_precision *precision, moekit_error *error);

#endif
