/* The device cache's bookkeeping, and its division of a prompt. Neither needs a device. */
#include "cache/slots.h"
#include "cache/split.h"
#include "support.h"

enum { LAYERS = 3, EXPERTS = 20, TOP_K = 4 };

struct model {
    struct mk_slots slots;
    struct mk_slot_layer layers[LAYERS];
};

static void release_model(void *object) {
    struct model *model = object;
    for (int i = 0; i < LAYERS; i++) mk_slots_remove(&model->slots, &model->layers[i]);
    mk_slots_reset(&model->slots, 0, NULL);
}

static struct model *model_with(int64_t count) {
    struct model *model = TAKE(struct model, 1);
    *model = (struct model){0};
    for (int i = 0; i < LAYERS; i++)
        OK(mk_slots_add(&model->slots, &model->layers[i], EXPERTS, &failure));
    OK(mk_slots_reset(&model->slots, count, &failure));
    return at_end(model, release_model);
}

static void check_each_slot_has_one_owner(const struct model *model) {
    int owners[LAYERS * EXPERTS] = {0};
    for (int64_t i = 0; i < model->slots.free_count; i++) owners[model->slots.free[i]]++;
    for (const struct mk_slot_layer *layer = model->layers; layer < model->layers + LAYERS; layer++)
        for (int e = 0; e < EXPERTS; e++)
            if (mk_slots_has(layer, e)) owners[layer->entries[e].slot]++;
    for (int slot = 0; slot < MK_COUNT(owners); slot++)
        assert_int_equal(owners[slot], slot < model->slots.count);
}

static void hits_pay_for_uploads_and_no_slot_is_lost(void **state) {
    enum { CALLS = 600 };
    for (int64_t count = 0; count <= (int64_t)LAYERS * EXPERTS; count += 1 + count / 3) {
        struct model *model = model_with(count);
        int64_t hits = 0;
        int64_t uploads = 0;
        for (int call = 0; call < CALLS; call++) {
            struct mk_slot_layer *layer = &model->layers[call % LAYERS];
            struct mk_demand demands[TOP_K];
            int32_t first = (int32_t)(mk_random_bits(&seed) % (EXPERTS - TOP_K + 1));
            for (int32_t k = 0; k < TOP_K; k++) {
                demands[k] = (struct mk_demand){first + k, 1};
                hits += mk_slots_has(layer, first + k);
            }
            mk_policy_observe(&model->slots.policy, &layer->usage, demands, TOP_K, 1);
            struct mk_admission admitted[MK_MOST_ADMISSIONS];
            int n =
                mk_slots_admit(&model->slots, layer, demands, TOP_K, MK_MOST_ADMISSIONS, admitted);
            for (int i = 0; i < n; i++, uploads++)
                mk_slots_put(&model->slots, layer, admitted[i].expert, admitted[i].slot,
                             uploads % 7 != 6);
            check_each_slot_has_one_owner(model);
        }
        assert_in_range(uploads, count, (hits + CALLS) / 4);
        int64_t shares = model->slots.window;
        for (int i = 0; i < LAYERS; i++) shares += model->layers[i].share;
        assert_int_equal(shares, count);
    }
}

static void a_held_expert_keeps_its_slot(void **state) {
    struct model *model = model_with(2);
    struct mk_slot_layer *layer = model->layers;
    for (int e = 0; e < 2; e++) {
        mk_slots_put(&model->slots, layer, e, mk_slots_take(&model->slots), true);
        mk_slots_hold(layer, e, 1);
    }
    assert_int_equal(mk_slots_take(&model->slots), MK_NO_SLOT);
    mk_slots_hold(layer, 1, -1);
    int32_t slot = layer->entries[1].slot;
    assert_int_equal(mk_slots_take(&model->slots), slot);
    assert_true(mk_slots_has(layer, 0) && !mk_slots_has(layer, 1));
}

/* On a simulated machine that is nothing like the first guess, the measurements find the split at
 * which the bus and the CPU end together, and find it again after the bus was far too slow. */
static void measured_rates_balance_a_prompt(void **state) {
    enum { MISSES = 96 };
    struct mk_demand misses[MISSES];
    for (int32_t i = 0; i < MISSES; i++) misses[i] = (struct mk_demand){i, 1 + i * 37 % MISSES};
    mk_sort_by_tokens(misses, MISSES);
    const struct mk_rates real = {{[MK_BUS] = 4e-4, [MK_DEVICE] = 1e-5, [MK_CPU] = 2e-4}};
    struct mk_rates rates = {{[MK_BUS] = 1e-5, [MK_DEVICE] = 1e-4, [MK_CPU] = 1e-2}};
    for (int prompt = 1; prompt <= 600; prompt++) {
        int64_t uploads = mk_split_misses(&rates, 0, misses, MISSES).uploads;
        double seconds[MK_WORKERS];
        for (int worker = 0; worker < MK_WORKERS; worker++) {
            double work = 0;
            for (int64_t i = 0; i < MISSES; i++)
                if ((i < uploads) == (worker != MK_CPU))
                    work += mk_expert_work(worker, misses[i].tokens);
            seconds[worker] =
                work * real.seconds[worker] * (prompt == 301 && worker == MK_BUS ? 1e12 : 1);
            mk_rates_update(&rates, worker, work, seconds[worker]);
        }
        if (prompt % 300 == 0) assert_true(fabs(seconds[MK_BUS] / seconds[MK_CPU] - 1) < 0.05);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(hits_pay_for_uploads_and_no_slot_is_lost),
        TEST(a_held_expert_keeps_its_slot),
        TEST(measured_rates_balance_a_prompt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
