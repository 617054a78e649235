#include "support.h"

#include "difference.h"
#include "os/process.h"
#include <unistd.h>

moekit_error failure;
uint64_t seed;
moekit_workspace *workspace;

static struct cleanup {
    void *object;
    void (*release)(void *object);
    struct cleanup *next;
} * cleanups;

void *at_end(void *object, void (*release)(void *object)) {
    struct cleanup *cleanup = malloc(sizeof *cleanup);
    if (!cleanup || !object) STOP("%s", "out of memory");
    *cleanup = (struct cleanup){object, release, cleanups};
    cleanups = cleanup;
    return object;
}

int begin_test(void **state) {
    (void)state;
    seed = 1;
    /* A test's threads all run, whatever the machine. */
    if (!getenv("OMP_DYNAMIC")) putenv("OMP_DYNAMIC=false");
    return moekit_workspace_create(&workspace, NULL) != MOEKIT_OK;
}

int end_test(void **state) {
    (void)state;
    while (cleanups) {
        struct cleanup *cleanup = cleanups;
        cleanups = cleanup->next;
        cleanup->release(cleanup->object);
        free(cleanup);
    }
    moekit_workspace_free(workspace);
    return 0;
}

void *take(int64_t bytes) { return at_end(calloc(1, mk_max(bytes, 1)), free); }

float *random_floats(int64_t count, float deviation) {
    float *values = TAKE(float, count);
    fill_random(&seed, deviation, values, count);
    return values;
}

void check_rows(const char *what, const float *got, const float *want, int64_t rows,
                int64_t columns, double tolerance) {
    for (int64_t row = 0; row < rows; row++) {
        double error = relative_error(got + row * columns, want + row * columns, columns);
        if (!(error <= tolerance) || !isfinite(want[row * columns]))
            STOP("%s: row %" PRId64 " is off by %g, and %g is allowed", what, row, error,
                 tolerance);
    }
}

moekit_options options_with(moekit_precision precision, int64_t threads, const char *isa) {
    return (moekit_options){sizeof(moekit_options), precision, .threads = threads, .isa = isa};
}

static void release_matrix(void *matrix) { free_random_matrix(matrix); }
static void release_weights(void *weights) { free_preset_weights(weights); }
static void release_residual(void *residual) { moekit_residual_free(residual); }
void release_layer(void *layer) { moekit_layer_free(layer); }

moekit_matrix *matrix_from(const struct recipe *recipe, int64_t rows, int64_t columns) {
    moekit_matrix *matrix = at_end(TAKE(moekit_matrix, 1), release_matrix);
    OK(random_matrix(recipe, rows, columns, &seed, matrix, &failure));
    return matrix;
}

moekit_matrix *matrix_of(const char *recipe, int64_t rows, int64_t columns) {
    struct recipe found;
    OK(find_recipe(recipe, &found, &failure));
    return matrix_from(&found, rows, columns);
}

struct preset_weights *weights_of(const struct preset *preset, const char *recipe) {
    struct recipe found;
    OK(find_recipe(recipe, &found, &failure));
    struct preset_weights *weights = at_end(TAKE(struct preset_weights, 1), release_weights);
    OK(make_preset_weights(preset, &found, weights, &failure));
    return weights;
}

struct preset_weights *mixed_weights(void) {
    static const char *const names[] = {"Q4_0", "BF16", "gptq-act-order", "fp8-block", "Q8_0"};
    static const float factor = 0.75F;
    struct preset preset = {.hidden = 160,
                            .intermediate_size = 192,
                            .experts = 4,
                            .top_k = 2,
                            .shared_intermediate_size = 64};
    struct preset_weights *weights = weights_of(&preset, "F16");
    for (int64_t i = 0; i < 3 * preset.experts; i++) {
        moekit_matrix *matrix = &weights->experts[i];
        *matrix = *matrix_of(names[i % MK_COUNT(names)], matrix->rows, matrix->columns);
        matrix->bias.data = random_floats(matrix->rows, 0.5F);
        matrix->factor.data = &factor;
    }
    weights->spec.router = matrix_of("mlx-8bit", preset.experts, preset.hidden);
    return weights;
}

moekit_layer *layer_of(const moekit_layer_spec *spec, moekit_options options) {
    moekit_layer *layer = NULL;
    OK(moekit_layer_create(spec, &options, &layer, &failure));
    return at_end(layer, release_layer);
}

moekit_residual *residual_of(const moekit_residual_spec *spec, moekit_options options) {
    moekit_residual *residual = NULL;
    OK(moekit_residual_create(spec, &options, &residual, &failure));
    return at_end(residual, release_residual);
}

void name_scratch(char name[32], const char *start) {
    static int count;
    do {
        snprintf(name, 32, "%.8s-%d-%d", start, mk_process_id(), count++);
    } while (mk_path_exists(name));
}

static char own_folder[32];

int enter_new_folder(void **state) {
    (void)state;
    name_scratch(own_folder, "folder");
    return !mk_make_folder(own_folder) || chdir(own_folder) != 0;
}

/* It exits, because cmocka does not count a failed teardown. */
int leave_empty_folder(void **state) {
    (void)state;
    if (chdir("..") == 0 && mk_remove_folder(own_folder)) return 0;
    print_error("the tests have left files in %s\n", own_folder);
    exit(EXIT_FAILURE);
}
