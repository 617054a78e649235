/* The codebook types as indices, against their expanded form. */
#include "format/format.h"
#include "kernel_support.h"
#include <moekit/cache.h>
#include <moekit/ops.h>
#include <stdio.h>
#include <unistd.h>

/* A short last panel, and more columns than are expanded at once. */
enum { ROWS = 37, COLUMNS = 2560, TOKENS = 7 };

static bool codebook_recipe_at(int index, struct recipe *recipe) {
    for (int i = 0; recipe_at(i, recipe); i++)
        if (mk_format(recipe->weights)->codebook && index-- == 0) return true;
    return false;
}

static void release_linear(void *linear) { moekit_linear_free(linear); }

static float *multiply(const moekit_matrix *matrix, moekit_options options, const float *x,
                       int64_t tokens) {
    moekit_linear *linear = NULL;
    float *y = TAKE(float, tokens * matrix->rows);
    OK(moekit_linear_create(matrix, &options, &linear, &failure));
    at_end(linear, release_linear);
    OK(moekit_linear_apply(linear, workspace, x, tokens, matrix->columns, y, &failure));
    return y;
}

static void both_forms_give_the_same_bits(void **state) {
    static const struct {
        moekit_precision precision;
        double tolerance;
    } cases[] = {{MOEKIT_PRECISION_FAST, 0.015},
                 {MOEKIT_PRECISION_FINE, 0.015},
                 {MOEKIT_PRECISION_F32, 2e-5}};
    float *x = random_floats((int64_t)TOKENS * COLUMNS, 1);
    struct recipe recipe;
    int types = 0;
    for (; codebook_recipe_at(types, &recipe); types++) {
        const moekit_matrix *matrix = matrix_from(&recipe, ROWS, COLUMNS);
        float *want =
            multiply(matrix, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL), x, TOKENS);
        for (int isa = 0; isa_under_test(isa); isa++)
            for (int i = 0; i < MK_COUNT(cases); i++) {
                moekit_options options = options_with(cases[i].precision, 1, isa_under_test(isa));
                options.codebooks = MOEKIT_CODEBOOKS_EXPANDED;
                float *expanded = multiply(matrix, options, x, TOKENS);
                check_rows(recipe.name, expanded, want, TOKENS, ROWS, cases[i].tolerance);
                options.codebooks = MOEKIT_CODEBOOKS_INDICES;
                assert_memory_equal(multiply(matrix, options, x, TOKENS), expanded,
                                    sizeof(float[TOKENS][ROWS]));
                assert_memory_equal(multiply(matrix, options, x, 1), expanded, sizeof(float[ROWS]));
            }
    }
    assert_int_equal(types, MK_CODEBOOK_COUNT - 1);
}

static moekit_options holding(moekit_codebooks codebooks) {
    moekit_options options = moekit_default_options();
    options.codebooks = codebooks;
    return options;
}

static double growth(const moekit_layer *layer) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    return (double)info.packed_bytes / (double)info.bytes;
}

static void the_option_chooses_the_size(void **state) {
    struct preset preset = {.hidden = 512, .intermediate_size = 256, .experts = 16, .top_k = 1};
    const moekit_layer_spec *spec = &weights_of(&preset, "IQ2_XXS")->spec;
    assert_true(growth(layer_of(spec, holding(MOEKIT_CODEBOOKS_AUTO))) <= 1.1);
    assert_true(growth(layer_of(spec, holding(MOEKIT_CODEBOOKS_INDICES))) <= 1.1);
    assert_true(growth(layer_of(spec, holding(MOEKIT_CODEBOOKS_EXPANDED))) > 1.5);

    moekit_options options = holding(MOEKIT_CODEBOOKS_EXPANDED + 1);
    moekit_layer *layer = NULL;
    REFUSED(moekit_layer_create(spec, &options, &layer, &failure), "codebooks");
}

static int64_t free_memory = INT32_MAX;

// NOLINTNEXTLINE(bugprone-reserved-identifier)
int64_t __wrap_mk_free_memory(const char *root) { return free_memory; }

static void put_number(FILE *file, uint64_t number, int bytes) { fwrite(&number, bytes, 1, file); }

static void put_text(FILE *file, const char *text) {
    put_number(file, strlen(text), 8);
    fputs(text, file);
}

/* Writes a GGUF file of one IQ2_XXS layer whose weights are zeros, and returns their size. */
static int64_t write_model(const char *path) {
    enum { WIDTH = 256, EXPERTS = 32, U32 = 4, STRING = 8, F32 = 0, IQ2_XXS = 16, ALIGNMENT = 32 };
    static const struct {
        const char *key;
        int value;
    } sizes[] = {{"qwen3moe.block_count", 1},
                 {"qwen3moe.embedding_length", WIDTH},
                 {"qwen3moe.expert_feed_forward_length", WIDTH},
                 {"qwen3moe.expert_count", EXPERTS},
                 {"qwen3moe.expert_used_count", 1}};
    static const char *const tensors[] = {"blk.0.ffn_gate_inp.weight", "blk.0.ffn_gate_exps.weight",
                                          "blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"};
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    fputs("GGUF", file);
    put_number(file, 3, 4);
    put_number(file, MK_COUNT(tensors), 8);
    put_number(file, 1 + MK_COUNT(sizes), 8);
    put_text(file, "general.architecture");
    put_number(file, STRING, 4);
    put_text(file, "qwen3moe");
    for (int i = 0; i < MK_COUNT(sizes); i++) {
        put_text(file, sizes[i].key);
        put_number(file, U32, 4);
        put_number(file, sizes[i].value, 4);
    }
    int64_t bytes = 0;
    for (int i = 0; i < MK_COUNT(tensors); i++) {
        bool router = i == 0;
        put_text(file, tensors[i]);
        put_number(file, router ? 2 : 3, 4);
        put_number(file, WIDTH, 8);
        if (!router) put_number(file, WIDTH, 8);
        put_number(file, EXPERTS, 8);
        put_number(file, router ? F32 : IQ2_XXS, 4);
        put_number(file, bytes, 8);
        bytes += EXPERTS * (router ? moekit_row_bytes(MOEKIT_F32, WIDTH)
                                   : WIDTH * moekit_row_bytes(MOEKIT_IQ2_XXS, WIDTH));
    }
    int64_t end = mk_round_up(ftell(file), ALIGNMENT) + bytes;
    assert_int_equal(fseeko(file, end - 1, SEEK_SET), 0);
    put_number(file, 0, 1);
    assert_int_equal(fclose(file), 0);
    return bytes;
}

static void a_checkpoint_is_expanded_only_if_memory_is_plentiful(void **state) {
    static const struct {
        double budget; /* over the file's size */
        moekit_codebooks codebooks;
        bool expanded, cached;
    } cases[] = {
        {3.5, MOEKIT_CODEBOOKS_AUTO, true, false},     {3.0, MOEKIT_CODEBOOKS_AUTO, false, false},
        {1.1, MOEKIT_CODEBOOKS_AUTO, false, false},    {0.9, MOEKIT_CODEBOOKS_AUTO, false, true},
        {9.0, MOEKIT_CODEBOOKS_INDICES, false, false}, {1.1, MOEKIT_CODEBOOKS_EXPANDED, true, true},
    };
    const char *path = "codebooks.gguf";
    int64_t bytes = write_model(path);
    for (int i = 0; i < MK_COUNT(cases); i++) {
        /* An automatic budget this small is two thirds of the free memory. */
        free_memory = (int64_t)(1.5 * cases[i].budget * (double)bytes);
        moekit_options options = holding(cases[i].codebooks);
        moekit_model *model = NULL;
        moekit_layer *layer = NULL;
        OK(moekit_model_open(path, &model, &failure));
        OK(moekit_model_layer(model, 0, &options, &layer, &failure));
        assert_int_equal(growth(layer) > 1.1, cases[i].expanded);
        assert_int_equal(moekit_layer_cache(layer) != NULL, cases[i].cached);
        moekit_layer_free(layer);
        moekit_model_close(model);
    }
    assert_int_equal(unlink(path), 0);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        TEST(both_forms_give_the_same_bits),
        TEST(the_option_chooses_the_size),
        TEST(a_checkpoint_is_expanded_only_if_memory_is_plentiful),
    };
    choose_isas(count, arguments);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
