/* Memory and allocations. The linker routes the library's allocations through this file. */
#include "format/format.h"
#include "store/store.h"
#include "support.h"
#include <stdio.h>

static _Atomic int64_t allocations;
static _Atomic int64_t failing_allocation = -1;

static bool allocation_fails(void) { return allocations++ == failing_allocation; }

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_mk_map_memory(int64_t bytes, int64_t alignment);

void *__wrap_malloc(size_t bytes) { return allocation_fails() ? NULL : __real_malloc(bytes); }

void *__wrap_calloc(size_t count, size_t bytes) {
    return allocation_fails() ? NULL : __real_calloc(count, bytes);
}

void *__wrap_mk_map_memory(int64_t bytes, int64_t alignment) {
    return allocation_fails() ? NULL : __real_mk_map_memory(bytes, alignment);
}
// NOLINTEND(bugprone-reserved-identifier)

static const struct preset small = {.hidden = 32,
                                    .intermediate_size = 32,
                                    .experts = 4,
                                    .top_k = 2,
                                    .shared_intermediate_size = 32,
                                    .shared_router = true};

static void scratch_is_bounded_and_a_warm_pass_allocates_nothing(void **state) {
    enum { TOKENS = 9000, FEWER = 4100 };
    const moekit_layer *layer =
        layer_of(&weights_of(&small, "Q8_0")->spec, options_with(MOEKIT_PRECISION_FAST, 2, NULL));
    float *x = random_floats(TOKENS * small.hidden, 1);
    float *y = TAKE(float, TOKENS *small.hidden);
    OK(moekit_forward(layer, workspace, x, NULL, FEWER, y, &failure));
    int64_t bytes = moekit_workspace_bytes(workspace);
    assert_true(bytes > 0 && allocations > 0);
    allocations = 0;
    OK(moekit_forward(layer, workspace, x, NULL, TOKENS, y, &failure));
    float *last = x + (TOKENS - 1) * small.hidden;
    OK(moekit_forward(layer, workspace, last, NULL, 1, last, &failure));
    assert_int_equal(allocations, 0);
    assert_int_equal(moekit_workspace_bytes(workspace), bytes);
    assert_memory_equal(last, y + (last - x), small.hidden * sizeof(float));
}

static void any_allocation_may_fail(void **state) {
    const moekit_layer_spec *spec = &weights_of(&small, "Q8_0")->spec;
    float *x = random_floats(small.hidden, 1);
    float *want = TAKE(float, small.hidden);
    float *y = TAKE(float, small.hidden);
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 1, NULL);
    OK(moekit_forward(layer_of(spec, options), workspace, x, NULL, 1, want, &failure));
    for (int64_t n = 0;; n++) {
        moekit_layer *layer = NULL;
        moekit_workspace *own = NULL;
        allocations = 0;
        failing_allocation = n;
        moekit_status status = moekit_workspace_create(&own, &failure);
        if (own) status = moekit_layer_create(spec, &options, &layer, &failure);
        if (layer) status = moekit_forward(layer, own, x, NULL, 1, y, &failure);
        failing_allocation = -1;
        assert_int_equal(status, allocations > n ? MOEKIT_ERR_MEMORY : MOEKIT_OK);
        if (layer) { /* it works again afterwards */
            OK(moekit_forward(layer, own, x, NULL, 1, y, &failure));
            assert_memory_equal(y, want, small.hidden * sizeof(float));
        }
        moekit_layer_free(layer);
        moekit_workspace_free(own);
        if (status != MOEKIT_OK) continue;
        assert_true(n > 10);
        return;
    }
}

static moekit_status train_step(const moekit_layer *layer, moekit_workspace *own, moekit_tape *tape,
                                const float *x, float *dx) {
    moekit_gradients gradients = moekit_default_gradients();
    gradients.x = dx;
    MK_TRY(moekit_tape_forward(layer, own, tape, x, NULL, 1, dx, &failure));
    return moekit_backward(layer, own, tape, dx, NULL, 1, &gradients, &failure);
}

static void check_failing_steps(const moekit_layer_spec *spec, moekit_precision precision,
                                bool recompute) {
    float *x = random_floats(small.hidden, 1);
    float *want = NULL;
    moekit_options options = options_with(precision, 1, NULL);
    for (int64_t n = -1; n < 0 || allocations > n - 1; n++) {
        moekit_layer *layer = NULL;
        moekit_workspace *own = NULL;
        moekit_tape *tape = NULL;
        float *dx = TAKE(float, small.hidden);
        allocations = 0;
        failing_allocation = n;
        moekit_status status = moekit_workspace_create(&own, &failure);
        if (own) status = moekit_layer_create_trainable(spec, &options, &layer, &failure);
        if (layer) status = moekit_tape_create(recompute, &tape, &failure);
        if (tape) status = train_step(layer, own, tape, x, dx);
        failing_allocation = -1;
        int64_t made = allocations;
        assert_int_equal(status, n >= 0 && made > n ? MOEKIT_ERR_MEMORY : MOEKIT_OK);
        if (n < 0) want = dx;
        if (tape) OK(train_step(layer, own, tape, x, dx));
        if (tape) assert_memory_equal(dx, want, small.hidden * sizeof(float));
        if (status == MOEKIT_OK && precision != MOEKIT_PRECISION_REFERENCE)
            assert_int_equal(allocations, made); /* a warm step needs none */
        moekit_tape_free(tape);
        moekit_layer_free(layer);
        moekit_workspace_free(own);
        allocations = made;
    }
}

static void any_allocation_may_fail_in_training(void **state) {
    for (int i = 0; i < 5; i++)
        check_failing_steps(&weights_of(&small, i % 2 ? "Q8_0" : "F32")->spec,
                            i < 4 ? MOEKIT_PRECISION_FAST : MOEKIT_PRECISION_REFERENCE, i / 2);
}

static void packing_adds_at_most_a_tenth_but_for_shifted_tables(void **state) {
    struct recipe recipe;
    for (int i = 0; recipe_at(i, &recipe); i++) {
        if (recipe.weights >= MOEKIT_IQ2_K && recipe.weights <= MOEKIT_IQ5_KS) continue;
        struct mk_source source = {.matrix = *matrix_of(recipe.name, 512, 1024), .indexed = true};
        int64_t packed = mk_source_plan(&source, MOEKIT_QUANTIZE_NONE, NULL);
        /* No kernel takes codes of under 2 bits, so these are held to the size of a 2-bit type. */
        if (recipe.weights == MOEKIT_TQ1_0 || recipe.weights == MOEKIT_Q1_0)
            source.matrix = *matrix_of("TQ2_0", 512, 1024);
        if (10 * packed > 11 * mk_source_bytes(&source))
            STOP("%s grows from %" PRId64 " to %" PRId64, recipe.name, mk_source_bytes(&source),
                 packed);
    }
}

static void a_file_that_shrinks_is_an_error_until_it_is_whole_again(void **state) {
    enum { BYTES = 16 * 32 * 4 };
    char path[32];
    name_scratch(path, "shrunk");
    int descriptor = mk_open_for_writing(path);
    assert_true(mk_set_length(descriptor, BYTES));
    struct mk_file file;
    OK(mk_file_open(&file, path, &failure));
    struct mk_store store;
    OK(mk_store_create(&store, 1, &failure));
    struct mk_source *source = &store.weights->source;
    *source = (struct mk_source){.matrix = moekit_dense_matrix(MOEKIT_F32, 16, 32, NULL),
                                 .places = {{&file, 0}}};
    OK(mk_source_complete(source, 16, 32, false, &failure));
    OK(mk_store_reserve(&store, 0, &failure));

    assert_true(mk_set_length(descriptor, BYTES - 1));
    REFUSED(mk_store_load(&store, NULL, 1, 2, &failure), "truncated");
    assert_false(mk_weights_ready(store.weights));
    assert_true(mk_set_length(descriptor, BYTES));
    OK(mk_store_load(&store, NULL, 1, 2, &failure));
    assert_true(mk_weights_ready(store.weights));
    mk_store_free(&store);
    mk_file_close(&file);
    mk_close(descriptor);
    mk_remove_file(path);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(scratch_is_bounded_and_a_warm_pass_allocates_nothing),
        TEST(any_allocation_may_fail),
        TEST(any_allocation_may_fail_in_training),
        TEST(packing_adds_at_most_a_tenth_but_for_shifted_tables),
        TEST(a_file_that_shrinks_is_an_error_until_it_is_whole_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
