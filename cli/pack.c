#include "command.h"
#include "model.h"
#include "progress.h"
#include "signals.h"
#include "summary.h"
#include <moekit/packed.h>
#include <signal.h>
#include <stdio.h>

static void show_progress(void *context, int64_t done, int64_t total) {
    (void)context;
    char amounts[2 * sizeof(struct short_text) + 4];
    snprintf(amounts, sizeof amounts, "%s of %s", bytes_text(done).text, bytes_text(total).text);
    progress_bar("packing", (double)done / (double)total, amounts);
}

static bool is_asked_to_stop(void *context) {
    (void)context;
    return deferred_signal() != 0;
}

static void print_report(const moekit_pack_report *report, const char *output) {
    moekit_error shown; /* which makes the path printable */
    mk_set_error(&shown, MOEKIT_OK, "%s", output);
    printf("%s: %" PRId64 " matrices, %s\n", shown.message, report->matrices,
           bytes_text(report->bytes).text);
    if (report->resumed) printf("%" PRId64 " were kept from an earlier run.\n", report->resumed);
    if (report->uncalibrated)
        printf("The importance matrix has no data for %" PRId64 ", whose columns count equally.\n",
               report->uncalibrated);
    if (!report->is_beside_model)
        puts(
            "Name it with --packed, or put it beside the model under a name that ends in .moekit.");
}

static moekit_status pack(const struct arguments *arguments, moekit_error *error) {
    const char *output = arguments->flags[FLAG_OUTPUT];
    moekit_pack_options options = moekit_default_pack_options();
    options.quantize = arguments->options.quantize;
    options.codebooks = arguments->options.codebooks;
    options.threads = arguments->options.threads;
    options.imatrix = arguments->flags[FLAG_IMATRIX];
    options.progress = show_progress;
    moekit_model *model = NULL;
    MK_TRY(open_model(arguments->model, &model, error));
    discard_on_signals(NULL, 0); /* for its handling of a limit on file size */
    defer_stop_signals();
    moekit_set_interrupt_check(is_asked_to_stop, NULL);
    moekit_pack_report report = moekit_default_pack_report();
    moekit_status status = moekit_model_pack(model, output, &options, &report, error);
    moekit_model_close(model);
    progress_clear();
    if (status == MOEKIT_OK) print_report(&report, output);
    if (status != MOEKIT_ERR_INTERRUPTED) return status;
    fputs("moekit: interrupted; the same command goes on from here\n", stderr);
    raise(deferred_signal());
    return status;
}

static moekit_status check_usage(const struct arguments *arguments, moekit_error *error) {
    if (arguments->processes->ranks > 1)
        return fail_usage(error, "pack is one process's work: run it without mpirun");
    if (arguments->flags[FLAG_IMATRIX] && arguments->options.quantize != MOEKIT_QUANTIZE_INT4)
        return fail_usage(error, "--imatrix needs --quantize int4");
    return MOEKIT_OK;
}

const struct command pack_command = {
    .name = "pack",
    .usage = "MODEL --output FILE [--quantize Q] [--imatrix FILE]",
    .summary = "write the experts as moekit computes on them, to start and stream faster",
    .details =
        "Writes a model's experts in moekit's own layout. The model is still needed. It finds a\n"
        "file beside it whose name ends in .moekit, if that has the quantisation that is asked\n"
        "for. A run that was stopped goes on from FILE.partial.",
    .required = BIT(OUTPUT),
    .optional = BIT(QUANTIZE) | BIT(IMATRIX) | BIT(CODEBOOKS) | BIT(THREADS),
    .own_help = {[FLAG_OUTPUT] = {"FILE", "the packed file, such as MODEL/int4.moekit"},
                 [FLAG_QUANTIZE] = {"Q", "int8 or int4: quantise the experts"},
                 [FLAG_CODEBOOKS] = {"C", "store IQ1 to IQ3 as: indices (default) or expanded"}},
    .check = check_usage,
    .run = pack,
};
