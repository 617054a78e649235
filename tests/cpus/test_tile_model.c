/* The model of AMX against the real instructions, bit for bit, on a machine that has them. */
#include "base/random.h"
#include "kernels/cpu.h"
#include "kernels/x86/tiles.h"
#include "support.h"
#include "tile_model.h"

enum { ROUNDS = 3000, STRIDE = 80, TILE_BYTES = MK_TILE_ROWS * STRIDE };
enum product { SIGNED_BYTES, MIXED_BYTES, BF16, PRODUCTS };

static int below(int limit) { return (int)(mk_random_bits(&seed) % limit); }

/* Read as bf16 or as f32, these are finite, with exponents from `least` on. Exponent 0 is that of
 * subnormal numbers. */
static void fill_floats(uint8_t *bytes, int least) {
    for (int64_t i = 0; i < TILE_BYTES; i += 2) {
        uint16_t half = (uint16_t)((below(1 << 16) & 0x807F) | (least + below(12)) << 7);
        memcpy(bytes + i, &half, sizeof half);
    }
}

static void fill_operands(enum product product, uint8_t operands[3][TILE_BYTES]) {
    /* Usual numbers, subnormal operands, and results around the smallest normal number. */
    static const int exponents[][3] = {{125, 120, 120}, {20, 0, 140}, {0, 55, 60}};
    const int *least = exponents[below(MK_COUNT(exponents))];
    for (int tile = 0; tile < 3; tile++) {
        if (product == BF16) fill_floats(operands[tile], least[tile]);
        else
            for (int i = 0; i < TILE_BYTES; i++) operands[tile][i] = (uint8_t)below(256);
    }
}

static void multiply_both(enum product product) {
    if (product == SIGNED_BYTES) MK_MULTIPLY_TILES(tdpbssd, 0, 1, 2);
    else if (product == MIXED_BYTES) MK_MULTIPLY_TILES(tdpbsud, 0, 1, 2);
    else MK_MULTIPLY_TILES(tdpbf16ps, 0, 1, 2);
    static void (*const models[])(int, int, int) = {model_tdpbssd, model_tdpbsud, model_tdpbf16ps};
    models[product](0, 1, 2);
}

static void check_configurations(void) {
    struct mk_tile_config real;
    struct mk_tile_config model;
    MK_STORE_CONFIG(&real);
    model_sttilecfg(&model);
    assert_memory_equal(&real, &model, sizeof real);
}

static void random_products_agree(void **state) {
    if (!(mk_cpu_features() & MK_CPU_AMX) || !mk_may_use_amx()) skip();
    for (int round = 0; round < ROUNDS; round++) {
        uint8_t rows = (uint8_t)(1 + below(MK_TILE_ROWS));
        uint8_t depth = (uint8_t)(1 + below(MK_TILE_ROWS));
        uint16_t width = (uint16_t)(4 + 4 * below(MK_PANEL));
        struct mk_tile_config config = {1, .row_bytes = {width, (uint16_t)(4 * depth), width},
                                        .rows = {rows, rows, depth}};
        uint8_t operands[3][TILE_BYTES];
        fill_operands(round % PRODUCTS, operands);
        MK_LOAD_CONFIG(&config);
        model_ldtilecfg(&config);
        check_configurations();
        MK_LOAD_TILE(tileloadd, 0, operands[0], STRIDE);
        MK_LOAD_TILE(tileloaddt1, 1, operands[1], STRIDE);
        MK_LOAD_TILE(tileloadd, 2, operands[2], STRIDE);
        for (int tile = 0; tile < 3; tile++) model_tileloadd(tile, operands[tile], STRIDE);
        if (below(4) == 0) {
            MK_ZERO_TILE(0);
            model_tilezero(0);
        }
        multiply_both(round % PRODUCTS);
        uint8_t results[2][TILE_BYTES];
        memset(results, 0x5A, sizeof results);
        MK_STORE_TILE(0, results[0]);
        model_tilestored(0, results[1], MK_LINE);
        assert_memory_equal(results[0], results[1], TILE_BYTES);
    }
    MK_RELEASE_TILES();
    model_tilerelease();
    check_configurations();
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(random_products_agree)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
