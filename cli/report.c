#include "base/numbers.h"
#include "command.h"
#include "os/atomic_file.h"
#include "overwrites.h"
#include "progress.h"
#include "report/page.h"
#include "report/terminal.h"
#include "signals.h"
#include "threads/parallel.h"
#include <stdlib.h>

static moekit_status parse_budget(const struct arguments *arguments, int64_t *budget,
                                  moekit_error *error) {
    MK_TRY(parse_size(arguments, FLAG_MEMORY, true, budget, error));
    if (arguments->flags[FLAG_MEMORY] && !*budget) *budget = moekit_automatic_budget(0);
    return MOEKIT_OK;
}

/* The speeds default to those of a desktop with a large gaming card, PCIe 4, DDR5 and an SSD. */
static moekit_status parse_machine(const struct arguments *arguments, struct machine *machine,
                                   moekit_error *error) {
    *machine = (struct machine){.gb_per_second = {[MK_DEVICE] = 900, [MK_BUS] = 25, [MK_CPU] = 60},
                                .disk_gb_per_second = 3.5};
    MK_TRY(parse_budget(arguments, &machine->ram_budget, error));
    MK_TRY(parse_size(arguments, FLAG_DEVICE_CACHE, false, &machine->device_budget, error));
    const struct {
        enum flag flag;
        double *value;
    } speeds[] = {{FLAG_DEVICE_SPEED, &machine->gb_per_second[MK_DEVICE]},
                  {FLAG_BUS_SPEED, &machine->gb_per_second[MK_BUS]},
                  {FLAG_RAM_SPEED, &machine->gb_per_second[MK_CPU]},
                  {FLAG_DISK_SPEED, &machine->disk_gb_per_second}};
    for (int i = 0; i < MK_COUNT(speeds); i++) {
        if (arguments->flags[speeds[i].flag] && !machine->device_budget)
            return fail_usage(error, "--%s needs --device-cache", flag_name(speeds[i].flag));
        MK_TRY(parse_real(arguments, speeds[i].flag, 0.001, 1e6, speeds[i].value, error));
    }
    return MOEKIT_OK;
}

static moekit_status check(const struct arguments *arguments, moekit_error *error) {
    return parse_machine(arguments, &(struct machine){0}, error);
}

/* For the caller to free; NULL if memory is short. */
static char *name_page(const struct arguments *arguments) {
    if (arguments->flags[FLAG_OUTPUT]) return strdup(arguments->flags[FLAG_OUTPUT]);
    const char *trace = arguments->model;
    const char *ending = strrchr(trace, '.');
    if (!ending || strcmp(ending, ".jsonl") != 0) ending = trace + strlen(trace);
    char *name = NULL;
    return asprintf(&name, "%.*s.html", (int)(ending - trace), trace) < 0 ? NULL : name;
}

static struct mk_atomic_file atomic_file; /* static, for the signal handler */

static moekit_status locate_page(const struct arguments *arguments, const char *page,
                                 moekit_error *error) {
    struct arguments with_page = *arguments; /* whose name may be the default one */
    with_page.flags[FLAG_OUTPUT] = page;
    MK_TRY(refuse_overwrites(&report_command, &with_page, error));
    MK_TRY(mk_atomic_file_locate(&atomic_file, page, error));
    if (atomic_file.standard_output && arguments->flags[FLAG_JSON])
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the page and --json would both go to standard output");
    return MOEKIT_OK;
}

struct report {
    struct report_options options;
    struct analysis analysis;
};

static bool write_report(FILE *stream, const void *context) {
    const struct report *report = context;
    write_page(stream, &(struct page){&report->analysis, report->options.trace});
    return true;
}

static moekit_status save_page(const struct report *report, moekit_error *error) {
    discard_on_signals(&atomic_file, 1);
    moekit_status status = mk_atomic_file_write(&atomic_file, write_report, report, error);
    if (status == MOEKIT_OK) status = mk_atomic_file_commit(&atomic_file, error);
    mk_atomic_file_discard(&atomic_file);
    return status;
}

static moekit_status make_report(struct report *report, const struct arguments *arguments,
                                 const char *page, moekit_error *error) {
    int threads = (int)arguments->options.threads;
    report->options = (struct report_options){.trace = arguments->model,
                                              .exact = arguments->flags[FLAG_EXACT],
                                              .threads = threads ? threads : mk_default_threads()};
    MK_TRY(parse_machine(arguments, &report->options.machine, error));
    MK_TRY(locate_page(arguments, page, error));
    MK_TRY(analyse(&report->analysis, &report->options, error));
    progress_clear();
    MK_TRY(save_page(report, error));
    if (arguments->flags[FLAG_JSON]) print_json_report(&report->analysis, arguments->model, page);
    else if (!atomic_file.standard_output) print_report(&report->analysis, arguments->model, page);
    return MOEKIT_OK;
}

static moekit_status run(const struct arguments *arguments, moekit_error *error) {
    char *page = name_page(arguments);
    if (!page) return mk_fail_memory(error, "a file name");
    struct report report = {0};
    moekit_status status = make_report(&report, arguments, page, error);
    analysis_free(&report.analysis);
    free(page);
    return status;
}

const struct command report_command = {
    .name = "report",
    .operand = "TRACE",
    .usage = "TRACE [options]",
    .summary = "tell from a routing trace how much memory a model needs",
    .details =
        "Runs a trace through a simulated cache at a range of budgets. Prints the memory that\n"
        "each hit rate needs, beside the optimal policy, LFU and LRU, and writes a page with\n"
        "those curves and each expert's load. --trace of 'run' and 'bench' records a trace.",
    .optional = BIT(OUTPUT) | BIT(MEMORY) | BIT(EXACT) | BIT(JSON) | BIT(THREADS) |
                BIT(DEVICE_CACHE) | BIT(DEVICE_SPEED) | BIT(BUS_SPEED) | BIT(RAM_SPEED) |
                BIT(DISK_SPEED),
    .own_help = {[FLAG_OUTPUT] = {"PAGE.html", "the page (default: beside the trace)"},
                 [FLAG_MEMORY] = {"8G", "a budget to give the figures for, as well"},
                 [FLAG_DEVICE_CACHE] = {"6G",
                                        "predict the speed with this much of a GPU for experts"}},
    .check = check,
    .run = run,
};
