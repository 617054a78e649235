/* What a cache holds, reads and counts. */
#include "disk_model.h"
#include "os/system.h"
#include <stdio.h>
#include <unistd.h>

static void no_budget_changes_a_bit_or_is_overdrawn(void **state) {
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++) {
        struct disk_model *model = disk_model_of(true, precision);
        int64_t buffer = buffer_bytes(model);
        const int64_t budgets[] = {buffer, 2 * buffer + 1, 5 * buffer, 17 * buffer,
                                   MOEKIT_UNLIMITED};
        for (int b = 0; b < MK_COUNT(budgets); b++) {
            moekit_cache *cache = cache_of(budgets[b]);
            const moekit_layer *layers[DISK_LAYERS];
            for (int i = 0; i < DISK_LAYERS; i++)
                layers[i] = cached_layer(model, i, cache, 1 + b % 2);
            const int64_t counts[] = {1, 2, 150, 1, 7};
            for (int i = 0; i < MK_COUNT(counts) * DISK_LAYERS; i++) {
                check_bits(model, i % DISK_LAYERS, layers[i % DISK_LAYERS],
                           counts[i / DISK_LAYERS]);
                assert_true(counters_in(cache).resident_bytes <= budgets[b]);
            }
            bool evicts = precision != MOEKIT_PRECISION_REFERENCE && budgets[b] != MOEKIT_UNLIMITED;
            assert_int_equal(counters_in(cache).evictions > 0, evicts);
        }
    }
}

static void a_budget_below_one_expert_is_refused(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_options options = moekit_default_options();
    options.cache = cache_of(buffer_bytes(model) - 1);
    char least[32];
    snprintf(least, sizeof least, "is %" PRId64 "K", buffer_bytes(model) >> 10);
    moekit_layer *layer = NULL;
    REFUSED(moekit_layer_create(model->specs, &options, &layer, &failure), least);
    assert_int_equal(counters_in(options.cache).expert_bytes, 0);
}

static void a_batch_reads_each_expert_once(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *cache = cache_of(buffer_bytes(model));
    check_bits(model, 0, cached_layer(model, 0, cache, 2), 5000);
    assert_int_equal(counters_in(cache).misses, DISK_EXPERTS);
    int64_t stored = DISK_EXPERTS * 3 * 64 * moekit_row_bytes(MOEKIT_Q8_0, DISK_HIDDEN);
    assert_in_range(counters_in(cache).bytes_read, stored,
                    stored + DISK_EXPERTS * 3 * 2 * MK_DISK_BLOCK);
}

static void calls_with_no_expert_and_grouped_products_work(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    const moekit_layer *layer = cached_layer(model, 1, cache_of(2 * buffer_bytes(model)), 2);
    float *x = random_floats(DISK_EXPERTS * DISK_HIDDEN, 1);
    int64_t offsets[DISK_EXPERTS + 1];
    for (int e = 0; e <= DISK_EXPERTS; e++) offsets[e] = e - e % 2;
    float *got = TAKE(float, DISK_EXPERTS * 64);
    float *want = TAKE(float, DISK_EXPERTS * 64);
    OK(moekit_grouped_matmul(layer, workspace, MOEKIT_UP, x, offsets, got, &failure));
    OK(moekit_grouped_matmul(model->in_memory[1], workspace, MOEKIT_UP, x, offsets, want,
                             &failure));
    assert_memory_equal(got, want, DISK_EXPERTS * 64 * sizeof *got);
    OK(moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, x, 1, &(int32_t){-1}, x, 1, got,
                      &failure));
    assert_memory_equal(got, TAKE(float, DISK_HIDDEN), DISK_HIDDEN * sizeof *got);
}

/* LRU would get none. The best possible is one for each slot. */
static void sweeps_over_all_experts_still_hit(void **state) {
    enum { HELD = 24, SWEEPS = 10 };
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *cache = cache_of(HELD * buffer_bytes(model));
    const moekit_layer *layers[DISK_LAYERS];
    int32_t all[DISK_EXPERTS];
    for (int i = 0; i < DISK_LAYERS; i++) layers[i] = cached_layer(model, i, cache, 1);
    for (int e = 0; e < DISK_EXPERTS; e++) all[e] = e;
    for (int i = 0; i < (1 + SWEEPS) * DISK_LAYERS; i++)
        OK(use_experts(layers[i % DISK_LAYERS], all, DISK_EXPERTS));
    assert_in_range(counters_in(cache).hits, SWEEPS * HELD * 3 / 4, SWEEPS * HELD);
}

static bool is_resident(const moekit_layer *layer, int expert) {
    bool resident[DISK_EXPERTS];
    OK(moekit_layer_resident(layer, resident, &failure));
    return resident[expert];
}

static void a_favourite_outlasts_passers_by_but_not_an_idle_layer(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *cache = cache_of(3 * buffer_bytes(model));
    const moekit_layer *layers[3];
    for (int i = 0; i < 3; i++) layers[i] = cached_layer(model, i, cache, 1);
    for (int i = 0; i < 8; i++) OK(use_experts(layers[0], &(int32_t){0}, 1));
    for (int32_t e = 1; e < DISK_EXPERTS; e++) OK(use_experts(layers[0], &e, 1));
    assert_true(is_resident(layers[0], 0));
    for (int32_t i = 0; i < 100; i++) OK(use_experts(layers[1 + i % 2], &(int32_t){i / 2 % 2}, 1));
    assert_false(is_resident(layers[0], 0));
}

static void pins_stay_and_leave_room(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    int64_t buffer = buffer_bytes(model);
    moekit_cache *cache = cache_of(3 * buffer);
    const moekit_layer *layer = cached_layer(model, 0, cache, 1);
    check_bits(model, 0, layer, 50);
    const int32_t ids[] = {4, -1, 7, 4, 9};
    OK(moekit_layer_pin(layer, ids, 4, &failure));
    REFUSED(moekit_layer_pin(layer, ids, 5, &failure), "room to read one more");
    REFUSED(moekit_layer_pin(layer, &(int32_t){DISK_EXPERTS}, 1, &failure), "expert id");
    assert_int_equal(counters_in(cache).pinned_bytes, 2 * buffer);
    const moekit_layer *other = cached_layer(model, 1, cache, 1);
    check_bits(model, 1, other, 50);
    check_bits(model, 0, layer, 50);
    assert_true(is_resident(layer, 4) && is_resident(layer, 7) && !is_resident(layer, 9));
    OK(moekit_layer_unpin(layer, ids, 5, &failure));
    OK(moekit_layer_pin(other, ids + 2, 2, &failure));
    assert_int_equal(counters_in(cache).pinned_bytes, 2 * buffer);
    assert_true(is_resident(other, 4) && is_resident(other, 7));
}

static void what_is_prefetched_is_a_hit(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *cache = cache_of(2 * DISK_TOP_K * buffer_bytes(model));
    const moekit_layer *first = cached_layer(model, 0, cache, 1);
    const moekit_layer *second = cached_layer(model, 1, cache, 1);
    check_bits(model, 0, first, 50);
    float *x = random_floats(DISK_HIDDEN, 1);
    OK(moekit_layer_prefetch_for(second, workspace, x, NULL, 1, &failure));
    assert_int_equal(counters_in(cache).prefetches, DISK_TOP_K);
    check_bits(model, 0, first, 1); /* its misses evict its own experts */
    int64_t misses = counters_in(cache).misses;
    OK(moekit_forward(second, workspace, x, NULL, 1, x, &failure));
    assert_int_equal(counters_in(cache).misses, misses);

    int32_t all[DISK_EXPERTS];
    for (int e = 0; e < DISK_EXPERTS; e++) all[e] = e;
    OK(moekit_layer_prefetch(first, all, DISK_EXPERTS, &failure)); /* more than fits */
    check_bits(model, 0, first, 1);
    check_bits(model, 1, second, 9);
}

static void loading_fills_the_room_and_freeing_returns_it(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    int64_t buffer = buffer_bytes(model);
    moekit_options options = moekit_default_options();
    options.cache = cache_of((DISK_EXPERTS + 2) * buffer);
    moekit_layer *first = NULL;
    OK(moekit_layer_create(model->specs, &options, &first, &failure));
    const moekit_layer *second = cached_layer(model, 1, options.cache, 1);
    assert_ptr_equal(moekit_layer_cache(first), options.cache);
    OK(moekit_layer_load(first, &failure));
    OK(moekit_layer_load(second, &failure));
    moekit_cache_counters counters = counters_in(options.cache);
    assert_int_equal(counters.resident_bytes, counters.budget);
    assert_int_equal(counters.evictions, 0);
    OK(moekit_layer_pin(first, &(int32_t){3}, 1, &failure));
    moekit_layer_free(first);
    counters = counters_in(options.cache);
    assert_int_equal(counters.resident_bytes, 2 * buffer);
    assert_int_equal(counters.pinned_bytes, 0);
    assert_int_equal(counters.expert_bytes, DISK_EXPERTS * buffer);
}

static bool stop(void *context) { return true; }

static void an_interrupted_load_can_be_done_again(void **state) {
    struct disk_model *model = disk_model_of(true, MOEKIT_PRECISION_FAST);
    moekit_cache *caches[] = {NULL, cache_of(MOEKIT_UNLIMITED)};
    for (int i = 0; i < MK_COUNT(caches); i++) {
        const moekit_layer *layer = cached_layer(model, 0, caches[i], 1);
        moekit_set_interrupt_check(stop, NULL);
        moekit_status status = moekit_layer_load(layer, &failure);
        moekit_set_interrupt_check(NULL, NULL);
        assert_int_equal(status, MOEKIT_ERR_INTERRUPTED);
        OK(moekit_layer_load(layer, &failure));
        check_bits(model, 0, layer, 60);
    }
    assert_int_equal(counters_in(caches[1]).misses, 0);
}

static void a_profile_warms_the_next_start(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache_options options = {.memory = 3 * buffer_bytes(model), .profile = "warm.profile"};
    unlink(options.profile);
    const int32_t favourites[2][2] = {{2, 5}, {7, -1}};
    for (int start = 0; start < 2; start++) {
        moekit_cache *cache = cache_with(options);
        const moekit_layer *layers[] = {cached_layer(model, 0, cache, 1),
                                        cached_layer(model, 3, cache, 1)};
        for (int i = 0; i < 10; i++) OK(use_experts(layers[i % 2], favourites[i % 2], 2));
        assert_int_equal(counters_in(cache).misses, start ? 0 : 3);
        assert_int_equal(counters_in(cache).prefetches, start ? 3 : 0);
        for (int32_t e = 0; e < DISK_EXPERTS; e++) OK(use_experts(layers[0], &e, 1));
        assert_int_equal(access(options.profile, F_OK) == 0, start);
        OK(moekit_cache_save(cache, &failure));
    }
    unlink(options.profile);
}

static void sizes_are_read_as_people_write_them(void **state) {
    static const struct {
        const char *text;
        int64_t bytes;
    } good[] = {{"8G", 8LL << 30}, {"8gb", 8LL << 30}, {"1.5 GiB", 3LL << 29},
                {".5m", 1 << 19},  {"4096", 4096},     {"12 B", 12},
                {"2T", 2LL << 40}, {"auto", 0},        {"Unlimited", MOEKIT_UNLIMITED}};
    static const char *const bad[] = {"",     "0",    "G",    "-1G", "8GG",      "1e9",
                                      "1,5G", "0x10", "8 Gx", "8iB", "9999999T", "0.1"};
    int64_t bytes = 0;
    for (int i = 0; i < MK_COUNT(good); i++) {
        OK(moekit_parse_memory(good[i].text, &bytes, &failure));
        assert_int_equal(bytes, good[i].bytes);
    }
    for (int i = 0; i < MK_COUNT(bad); i++)
        REFUSED(moekit_parse_memory(bad[i], &bytes, &failure), "no size of memory");
}

static void the_automatic_budget_leaves_a_reserve(void **state) {
    int64_t budget = counters_in(cache_of(0)).budget;
    assert_in_range(budget, 1 << 20, mk_total_memory());
    assert_in_range(moekit_automatic_budget(INT64_MIN), budget / 2, budget * 2);
    assert_in_range(moekit_automatic_budget(INT64_MAX), 1, budget / 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(no_budget_changes_a_bit_or_is_overdrawn),
        TEST(a_budget_below_one_expert_is_refused),
        TEST(a_batch_reads_each_expert_once),
        TEST(calls_with_no_expert_and_grouped_products_work),
        TEST(sweeps_over_all_experts_still_hit),
        TEST(a_favourite_outlasts_passers_by_but_not_an_idle_layer),
        TEST(pins_stay_and_leave_room),
        TEST(what_is_prefetched_is_a_hit),
        TEST(loading_fills_the_room_and_freeing_returns_it),
        TEST(an_interrupted_load_can_be_done_again),
        TEST(a_profile_warms_the_next_start),
        TEST(sizes_are_read_as_people_write_them),
        TEST(the_automatic_budget_leaves_a_reserve),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
