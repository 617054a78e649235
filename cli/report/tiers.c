#include "report/tiers.h"

#include "base/numbers.h"
#include "report/device_replay.h"
#include "report/simulation.h"
#include <stdlib.h>

/* A layer's call copies its routing, its input and its sums between the host and the device. This
 * is an assumption: about five small copies, each with a wait. */
static const double round_trip_seconds = 50e-6;

/* An upload reads an expert, writes it to pinned memory, and has the bus read it there. */
enum { RAM_PASSES_PER_UPLOAD = 3 };

/* The sums over the decoding calls that are measured. */
struct tally {
    int64_t requests, hits[PLACEMENT_COUNT], uploads;
    int64_t *tokens; /* by layer */
    double seconds, bus_seconds, cpu_alone_seconds;

    /* Those calls, whole and with only the experts that the device left to the CPU. */
    struct mk_recording whole, misses;
    int32_t *missed_ids;
};

static struct mk_rates rates_of(const struct machine *machine, int64_t expert_bytes) {
    double speeds[MK_WORKERS];
    for (int worker = 0; worker < MK_WORKERS; worker++)
        speeds[worker] = machine->gb_per_second[worker] * 1e9;
    return mk_rates_for(expert_bytes, speeds);
}

static double shared_seconds(const struct machine *machine, const struct mk_layer_shape *shape,
                             enum mk_worker worker, int64_t tokens) {
    return rates_of(machine, shape->bytes[1]).seconds[worker] * mk_expert_work(worker, tokens);
}

static void list_call(struct tally *tally, const struct mk_slot_layer *slotted,
                      struct mk_trace_call call, int32_t *missed) {
    for (int64_t i = 0; i < call.tokens * call.top_k; i++)
        missed[i] = call.ids[i] >= 0 && mk_slots_has(slotted, call.ids[i]) ? -1 : call.ids[i];
    tally->whole.calls[tally->whole.call_count++] = call;
    call.ids = missed;
    call.shared = false;
    tally->misses.calls[tally->misses.call_count++] = call;
}

static void measure_call(struct tally *tally, const struct machine *machine,
                         struct device_replay *replay, const struct mk_trace_call *call) {
    const struct mk_layer_shape *shape = &replay->load->layers[call->layer].shape;
    const struct mk_slot_layer *slotted = &replay->layers[call->layer].slotted;
    struct mk_rates rates = rates_of(machine, shape->bytes[0]);
    double seconds[MK_WORKERS] = {[MK_DEVICE] =
                                      shared_seconds(machine, shape, MK_DEVICE, call->tokens)};
    tally->cpu_alone_seconds += shared_seconds(machine, shape, MK_CPU, call->tokens);
    device_replay_begin(replay, call, tally->hits);
    for (const struct mk_demand *d = replay->demands; d < replay->demands + replay->demand_count;
         d++) {
        enum mk_worker worker = mk_slots_has(slotted, d->expert) ? MK_DEVICE : MK_CPU;
        seconds[worker] += rates.seconds[worker] * mk_expert_work(worker, d->tokens);
        tally->cpu_alone_seconds += rates.seconds[MK_CPU] * mk_expert_work(MK_CPU, d->tokens);
    }
    int uploads = device_replay_end(replay, call);
    seconds[MK_CPU] += RAM_PASSES_PER_UPLOAD * uploads * rates.seconds[MK_CPU];
    tally->seconds += fmax(seconds[MK_DEVICE], seconds[MK_CPU]) + round_trip_seconds;
    tally->bus_seconds += uploads * rates.seconds[MK_BUS];
    tally->uploads += uploads;
    tally->requests += replay->demand_count;
    tally->tokens[call->layer] += call->tokens;
}

static bool is_measured(const struct mk_recording *recording, int64_t index) {
    return index >= recording->call_count / 2 &&
           recording->calls[index].tokens <= MK_MOST_DECODED_TOKENS;
}

static moekit_status replay_calls(struct tally *tally, const struct machine *machine,
                                  struct device_replay *replay,
                                  const struct mk_recording *recording, moekit_error *error) {
    int64_t ids = 1;
    for (int64_t i = 0; i < recording->call_count; i++)
        ids += is_measured(recording, i) * recording->calls[i].tokens * recording->calls[i].top_k;
    tally->whole = tally->misses =
        (struct mk_recording){recording->layers, .layer_count = recording->layer_count};
    tally->whole.calls = calloc(recording->call_count, sizeof *recording->calls);
    tally->misses.calls = calloc(recording->call_count, sizeof *recording->calls);
    tally->tokens = calloc(recording->layer_count, sizeof *tally->tokens);
    int32_t *missed = tally->missed_ids = calloc(ids, sizeof *missed);
    if (!tally->whole.calls || !tally->misses.calls || !tally->tokens || !missed)
        return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; i < recording->call_count; i++) {
        const struct mk_trace_call *call = &recording->calls[i];
        if (i == recording->call_count / 2) device_replay_fix(replay);
        if (is_measured(recording, i)) {
            list_call(tally, &replay->layers[call->layer].slotted, *call, missed);
            missed += call->tokens * call->top_k;
            measure_call(tally, machine, replay, call);
        } else {
            device_replay_begin(replay, call, (int64_t[PLACEMENT_COUNT]){0});
            device_replay_end(replay, call);
        }
    }
    if (tally->requests) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "--device-cache needs decoding: the trace's second half has no call of at most "
                   "%d tokens that uses a routed expert",
                   MK_MOST_DECODED_TOKENS);
}

/* Runs calls through the cache in RAM. The outcome's bytes are those of all their tokens. */
static moekit_status read_from_disk(const struct mk_recording *calls, int64_t budget,
                                    struct outcome *outcome, moekit_error *error) {
    struct load load;
    struct workload workload = {0};
    moekit_status status = load_count(&load, calls, error);
    if (status == MOEKIT_OK) status = workload_make(&workload, calls, &load, false, error);
    if (status == MOEKIT_OK)
        status = simulate(&workload, POLICY_MOEKIT, NULL, budget, outcome, error);
    outcome->bytes_per_token *= (double)load.tokens;
    workload_free(&workload);
    load_free(&load);
    return status;
}

/* A prompt whose tokens choose as the trace's did, with the device as the trace leaves it. It reads
 * every expert that neither cache can hold. */
static void predict_prompt(struct tiers *tiers, const struct device_replay *replay) {
    const struct machine *machine = &tiers->machine;
    struct prediction *predictions[] = {&tiers->with_device, &tiers->cpu_alone};
    double seconds[2] = {0};
    double ram_bytes[2] = {0};
    double file_bytes[2] = {0};
    for (int64_t i = 0; i < replay->load->layer_count; i++) {
        const struct layer_load *layer = &replay->load->layers[i];
        struct mk_rates rates = rates_of(machine, layer->shape.bytes[0]);
        double resident_work = shared_seconds(machine, &layer->shape, MK_DEVICE, PREDICTED_PROMPT) /
                               rates.seconds[MK_DEVICE];
        seconds[1] += shared_seconds(machine, &layer->shape, MK_CPU, PREDICTED_PROMPT);
        int64_t misses = 0;
        for (int32_t e = 0; e < layer->shape.experts; e++) {
            int64_t picks = layer->experts[e].picks;
            if (!picks) continue;
            int32_t tokens = (int32_t)mk_ceil_div(picks * PREDICTED_PROMPT, layer->tokens);
            bool hit = mk_slots_has(&replay->layers[i].slotted, e);
            if (hit) resident_work += mk_expert_work(MK_DEVICE, tokens);
            else replay->demands[misses++] = (struct mk_demand){e, tokens};
            seconds[1] += rates.seconds[MK_CPU] * mk_expert_work(MK_CPU, tokens);
            for (int alone = hit; alone < 2; alone++) {
                ram_bytes[alone] += (double)layer->shape.bytes[0];
                file_bytes[alone] += (double)layer->shape.file_bytes[0];
            }
        }
        mk_sort_by_tokens(replay->demands, misses);
        seconds[0] += mk_split_misses(&rates, resident_work, replay->demands, misses).seconds;
    }
    for (int alone = 0; alone < 2; alone++) {
        double absent =
            machine->ram_budget ? 1 - (double)machine->ram_budget / ram_bytes[alone] : 0;
        double reading = absent * file_bytes[alone] / (machine->disk_gb_per_second * 1e9);
        predictions[alone]->prompt = PREDICTED_PROMPT / fmax(seconds[alone], reading);
    }
}

static moekit_status predict_decoding(struct tiers *tiers, const struct tally *tally,
                                      moekit_error *error) {
    const struct machine *machine = &tiers->machine;
    struct outcome behind_device = {.hit_rate = 1};
    struct outcome alone = {.hit_rate = 1};
    if (machine->ram_budget)
        MK_TRY(read_from_disk(&tally->whole, machine->ram_budget, &alone, error));
    if (machine->ram_budget && tally->hits[PLACEMENT_MOEKIT] < tally->requests)
        MK_TRY(read_from_disk(&tally->misses, machine->ram_budget, &behind_device, error));
    for (int i = 0; i < PLACEMENT_COUNT; i++)
        tiers->hit_rates[i] = (double)tally->hits[i] / (double)tally->requests;
    tiers->shares[TIER_DEVICE] = tiers->hit_rates[PLACEMENT_MOEKIT];
    tiers->shares[TIER_RAM] = (1 - tiers->shares[TIER_DEVICE]) * behind_device.hit_rate;
    tiers->shares[TIER_DISK] = (1 - tiers->shares[TIER_DEVICE]) * (1 - behind_device.hit_rate);
    for (int64_t i = 0; i < tally->whole.layer_count; i++)
        tiers->tokens = mk_max(tiers->tokens, tally->tokens[i]);
    double tokens = (double)tiers->tokens;
    double disk = machine->disk_gb_per_second * 1e9;
    tiers->uploads_per_token = (double)tally->uploads / tokens;
    tiers->with_device.decoding =
        tokens / fmax(tally->seconds + behind_device.bytes_per_token / disk, tally->bus_seconds);
    tiers->cpu_alone.decoding = tokens / (tally->cpu_alone_seconds + alone.bytes_per_token / disk);
    return MOEKIT_OK;
}

moekit_status tiers_predict(struct tiers *tiers, const struct mk_recording *recording,
                            const struct load *load, moekit_error *error) {
    struct device_replay replay;
    struct tally tally = {0};
    moekit_status status = device_replay_open(&replay, load, tiers->machine.device_budget, error);
    if (status == MOEKIT_OK)
        status = replay_calls(&tally, &tiers->machine, &replay, recording, error);
    if (status == MOEKIT_OK) status = predict_decoding(tiers, &tally, error);
    if (status == MOEKIT_OK) predict_prompt(tiers, &replay);
    for (int64_t i = 0; i < replay.pool_count; i++) tiers->slots += replay.pools[i].slots.count;
    device_replay_close(&replay);
    free(tally.whole.calls);
    free(tally.misses.calls);
    free(tally.missed_ids);
    free(tally.tokens);
    return status;
}
