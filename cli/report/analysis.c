#include "report/analysis.h"

#include "base/numbers.h"
#include "progress.h"
#include "report/text.h"
#include "threads/parallel.h"
#include <stdatomic.h>

static const int target_percents[TARGET_COUNT] = {50, 90, 95, 99};

/* Picks round-numbered budgets up to the one that holds every expert in use. The first lie closer
 * together, since the curve is steep there. */
static void plan_curve(struct analysis *analysis) {
    const struct load *load = &analysis->load;
    int64_t step = 1;
    while (step * MOST_CURVE_STEPS < load->used_bytes) step *= 2;
    analysis->curve_step = step;
    for (int64_t budget = mk_max(1, step >> FINER_STEPS); budget < load->used_bytes;
         budget += mk_min(budget, step))
        if (budget >= load->largest_bytes)
            analysis->points[analysis->curve_count++].budget = budget;
    analysis->points[analysis->curve_count++].budget =
        mk_max(load->used_bytes, load->largest_bytes);
    analysis->point_count = analysis->curve_count;
}

struct job {
    const struct analysis *analysis;
    const struct workload *workload;
    enum policy policy;
    struct eviction_order order;
    struct point *points;
    atomic_int *done;
    int total;
};

static bool reaches(const struct point *point, int percent) {
    return point->outcomes[POLICY_MOEKIT].hit_rate >= percent / 100.0;
}

static moekit_status measure(const struct job *job, struct point *point, moekit_error *error) {
    return simulate(job->workload, job->policy, &job->order, point->budget,
                    &point->outcomes[job->policy], error);
}

/* Bisects below the curve's first point that reaches the target. It tries only budgets that print
 * exactly, so that the one which a user copies is the one that was simulated. */
static moekit_status find_target(const struct job *job, struct point *target, moekit_error *error) {
    enum { PRECISION = 100 };
    const struct point *curve = job->analysis->points;
    int percent = target->target_percent;
    int64_t low = job->analysis->load.largest_bytes - 1;
    for (int i = 1; i < job->analysis->curve_count && !reaches(curve, percent); i++)
        low = curve++->budget;
    struct point best = *curve;
    while (best.budget - low > best.budget / PRECISION) {
        struct point middle = {.budget = round_memory_up(low + (best.budget - low + 1) / 2)};
        if (middle.budget >= best.budget) break;
        MK_TRY(measure(job, &middle, error));
        if (reaches(&middle, percent)) best = middle;
        else low = middle.budget;
    }
    *target = best;
    target->target_percent = percent;
    return MOEKIT_OK;
}

static moekit_status work(const void *context, struct mk_range range, moekit_error *error) {
    const struct job *job = context;
    for (struct point *point = job->points + range.begin; point < job->points + range.end;
         point++) {
        MK_TRY(point->budget ? measure(job, point, error) : find_target(job, point, error));
        int done = ++*job->done;
        if (range.thread == 0) progress_show("simulations", done, job->total);
    }
    return MOEKIT_OK;
}

static moekit_status simulate_all(struct analysis *analysis, const struct workload *workload,
                                  const struct report_options *options, moekit_error *error) {
    plan_curve(analysis);
    struct point *targets = analysis->points + analysis->curve_count;
    analysis->targets = targets;
    analysis->point_count += TARGET_COUNT;
    for (int i = 0; i < TARGET_COUNT; i++) targets[i].target_percent = target_percents[i];
    if (options->machine.ram_budget) {
        analysis->asked = &analysis->points[analysis->point_count];
        analysis->points[analysis->point_count++].budget = options->machine.ram_budget;
    }
    atomic_int done = 0;
    struct job job = {analysis,      workload,
                      POLICY_MOEKIT, .points = analysis->points,
                      .done = &done, .total = POLICY_COUNT * analysis->point_count};
    MK_TRY(mk_parallel_try(options->threads, analysis->curve_count, work, &job, error));
    job.points = targets;
    MK_TRY(mk_parallel_try(options->threads, analysis->point_count - analysis->curve_count, work,
                           &job, error));
    job.points = analysis->points;
    moekit_status status = MOEKIT_OK;
    while (status == MOEKIT_OK && ++job.policy < POLICY_COUNT) {
        status = eviction_order_make(&job.order, workload, job.policy, error);
        if (status == MOEKIT_OK)
            status = mk_parallel_try(options->threads, analysis->point_count, work, &job, error);
        eviction_order_free(&job.order);
    }
    return status;
}

static moekit_status analyse_recording(struct analysis *analysis,
                                       const struct mk_recording *recording,
                                       const struct report_options *options, moekit_error *error) {
    const struct load *load = &analysis->load;
    MK_TRY(load_count(&analysis->load, recording, error));
    if (options->machine.ram_budget && options->machine.ram_budget < load->largest_bytes)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "a memory budget of %" PRId64 " bytes is too small: an expert takes %s",
                       options->machine.ram_budget, memory_text(load->largest_bytes).text);
    analysis->tiers.machine = options->machine;
    if (options->machine.device_budget)
        MK_TRY(tiers_predict(&analysis->tiers, recording, load, error));
    if (!load_repeats(load)) return MOEKIT_OK;
    struct workload workload;
    moekit_status status = workload_make(&workload, recording, load, options->exact, error);
    analysis->sample_stride = workload.sample_stride;
    if (status == MOEKIT_OK) status = simulate_all(analysis, &workload, options, error);
    workload_free(&workload);
    return status;
}

moekit_status analyse(struct analysis *analysis, const struct report_options *options,
                      moekit_error *error) {
    *analysis = (struct analysis){.sample_stride = 1};
    struct mk_recording recording;
    moekit_status status = mk_recording_read(&recording, options->trace, error);
    if (status == MOEKIT_OK) {
        status = analyse_recording(analysis, &recording, options, error);
        if (status != MOEKIT_OK) mk_add_context(error, "%s", options->trace);
    }
    mk_recording_free(&recording);
    return status;
}

void analysis_free(struct analysis *analysis) { load_free(&analysis->load); }
