#ifndef MK_TESTS_SUPPORT_H
#define MK_TESTS_SUPPORT_H

#include "base/numbers.h"
#include "bench/presets.h"
#include <moekit/moekit.h>
#include <moekit/residual.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* Calls under test take this as their last argument. */
extern moekit_error failure;

#define OK(call)                                                                                   \
    do {                                                                                           \
        if ((call) != MOEKIT_OK) STOP("%s", failure.message);                                      \
    } while (0)

#define REFUSED(call, phrase)                                                                      \
    do {                                                                                           \
        if ((call) == MOEKIT_OK) STOP("expected a refusal with '%s'", phrase);                     \
        if (!strstr(failure.message, phrase)) STOP("no '%s' in: %s", phrase, failure.message);     \
    } while (0)

/* cmocka's failure does not return, but is not declared so. */
#define STOP(...)                                                                                  \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        abort();                                                                                   \
    } while (0)

/* Releases the object as the test ends, before whatever was there before it. */
void *at_end(void *object, void (*release)(void *object));
void release_layer(void *layer);

/* Memory of exactly this size, so that a sanitizer sees an overrun. It lasts until the test ends.
 */
void *take(int64_t bytes);
#define TAKE(type, count) ((type *)take((count) * (int64_t)sizeof(type)))
float *random_floats(int64_t count, float deviation);

/* Seeded anew for each test. */
extern uint64_t seed;
extern moekit_workspace *workspace;

int begin_test(void **state);
int end_test(void **state);
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin_test, end_test)

/* Gives a name in the working folder that no other test is using. */
void name_scratch(char name[32], const char *start);

/* A group's set-up and teardown. The second fails if the tests have left anything behind. */
int enter_new_folder(void **state);
int leave_empty_folder(void **state);

/* Fails on the first row whose relative L2 error is above the tolerance, or not a number. */
void check_rows(const char *what, const float *got, const float *want, int64_t rows,
                int64_t columns, double tolerance);

moekit_options options_with(moekit_precision precision, int64_t threads, const char *isa);

/* These last until the test ends, too. */
moekit_matrix *matrix_from(const struct recipe *recipe, int64_t rows, int64_t columns);
moekit_matrix *matrix_of(const char *recipe, int64_t rows, int64_t columns);
struct preset_weights *weights_of(const struct preset *preset, const char *recipe);
struct preset_weights *mixed_weights(void); /* formats differ by matrix, with biases and factors */
moekit_layer *layer_of(const moekit_layer_spec *spec, moekit_options options);
moekit_residual *residual_of(const moekit_residual_spec *spec, moekit_options options);

#endif
