#include "command.h"

#include "base/numbers.h"
#include "device.h"
#include "options/settings.h"
#include <errno.h>
#include <getopt.h>
#include <moekit/cache.h>
#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name, *value, *help;
    /* It cannot be shortened. Every new flag is so, or it could make an abbreviation that a
     * released script uses ambiguous. */
    bool whole;
} flags[FLAG_COUNT] = {
    [FLAG_LAYER] = {"layer", "N", .help = "the layer, counted from 0 with the dense ones"},
    [FLAG_INPUT] = {"input", "X.npy", .help = "activations: floats of shape [..., hidden]"},
    [FLAG_OUTPUT] = {"output", "Y.npy", .help = "the result: float32, of the input's shape"},
    [FLAG_AGAINST] = {"against", "THEIRS.npy", .help = "your engine's output for the same input"},
    [FLAG_EXPERTS] = {"experts", "IDS.npy",
                      .help = "the experts that your engine chose, [tokens, K]"},
    [FLAG_WEIGHTS] = {"routing-weights", "W.npy",
                      .help = "their routing weights, in the same order", .whole = true},
    [FLAG_EXPERTS_OUT] = {"experts-out", "IDS.npy",
                          .help = "the chosen experts: int32 [tokens, K]"},
    [FLAG_WEIGHTS_OUT] = {"weights-out", "W.npy",
                          .help = "their routing weights: float32 [tokens, K]"},
    [FLAG_TOKEN_IDS] = {"token-ids", "T.npy", .help = "token ids, for layers that route by them"},
    [FLAG_RESIDUAL] = {"residual", NULL,
                       .help = "take and give residual streams, [..., streams * hidden]"},
    [FLAG_TOLERANCE] = {"tolerance", "T",
                        .help = "the relative error allowed a token (default 0.05)"},
    [FLAG_PRESET] = {"preset", "NAME",
                     .help = "random weights of a real model's shape, in place of MODEL"},
    [FLAG_FORMAT] = {"format", "NAME",
                     .help = "the preset's weight format (default: the one listed)"},
    [FLAG_TOKENS] = {"tokens", "1,32,512", .help = "the token counts to time"},
    [FLAG_SECONDS] = {"seconds", "S", .help = "the time for each count (default 1)"},
    [FLAG_SKEW] = {"skew", "S", .help = "0 to 1: how alike the tokens are, and so their experts"},
    [FLAG_VERIFY] = {"verify", NULL, .help = "compare with the scalar reference first"},
    [FLAG_EXACT] = {"exact", NULL, .help = "simulate every expert, however long the trace"},
    [FLAG_JSON] = {"json", NULL, .help = "print JSON"},
    [FLAG_REPLAY] = {"replay", "TRACE", .help = "time a recorded trace's calls, from a cold cache"},
    [FLAG_MEMORY] = {"memory", "8G", .help = "the experts' budget; the rest are read as needed"},
    [FLAG_PROFILE] = {"profile", "FILE",
                      .help = "warm the cache from this usage profile, and update it"},
    [FLAG_TRACE] = {"trace", "FILE", .help = "record every call's experts, for 'moekit report'"},
    [FLAG_COUNTERS] = {"counters", NULL, .help = "print hits, misses and reads on standard error"},
    [FLAG_RESIDENT] = {"resident", "IDS.npy",
                       .help = "the experts that the next two take as resident"},
    [FLAG_RESIDENT_BONUS] = {"resident-bonus", "B",
                             .help = "lossy: select resident experts by score * exp(B)"},
    [FLAG_SKIP_BELOW] = {"skip-below", "TAU",
                         .help = "lossy: skip absent experts below this weight fraction"},
    [FLAG_PROTECT] = {"protect", "P", .help = "top picks that those two never change (default 3)"},
    [FLAG_EXACT_TAIL] = {"exact-tail", "N", .help = "last tokens that they never change"},
    [FLAG_PRECISION] = {"precision", "P", .help = "fast (default), fine, f32, bf16 or reference"},
    [FLAG_QUANTIZE] = {"quantize", "Q", .help = "int8 or int4: quantise the experts as they load"},
    [FLAG_IMATRIX] = {"imatrix", "FILE",
                      .help = "calibrate int4 with llama.cpp's importance matrix"},
    [FLAG_PACKED] = {"packed", "FILE",
                     .help = "from 'moekit pack', or none (default: beside MODEL)"},
    [FLAG_CODEBOOKS] = {"codebooks", "C",
                        .help = "hold IQ1 to IQ3 as: auto (default), indices or expanded",
                        .whole = true},
    [FLAG_THREADS] = {"threads", "N",
                      .help = "at most this many (default: one for each usable CPU)"},
    [FLAG_ISA] = {"isa", "NAME", .help = "instruction set (default: the fastest); see --version"},
    [FLAG_UNEQUAL_BITS] = {"unequal-bits", NULL,
                           .help = "use this machine's instruction set, whatever the leader's",
                           .whole = true},
    [FLAG_DEVICE] = {"device", "NAME",
                     .help = "cpu (default), cuda or opencl; cuda:1 is the second"},
    [FLAG_DEVICE_MEMORY] = {"device-memory", "2G",
                            .help = "a layer's budget there; the CPU computes the rest"},
    [FLAG_DEVICE_CACHE] = {"device-cache", "6G",
                           .help = "or one budget there for all layers, or auto", .whole = true},
    [FLAG_FIXED_PLACEMENT] = {"fixed-placement", NULL,
                              .help = "never change that cache, so that bits repeat",
                              .whole = true},
    [FLAG_UPLOAD_TOKENS] = {"upload-tokens", "N",
                            .help = "a prompt uploads experts with this many (default: measure)",
                            .whole = true},
    [FLAG_DEVICE_SPEED] = {"device-speed", "900", .help = "GB/s of that GPU's memory",
                           .whole = true},
    [FLAG_BUS_SPEED] = {"bus-speed", "25", .help = "GB/s from the host to it", .whole = true},
    [FLAG_RAM_SPEED] = {"ram-speed", "60", .help = "GB/s at which the CPU reads", .whole = true},
    [FLAG_DISK_SPEED] = {"disk-speed", "3.5",
                         .help = "GB/s of the disk, for what --memory leaves there", .whole = true},
};

const char *flag_name(enum flag flag) { return flags[flag].name; }

const char *precision_name(moekit_precision precision) { return mk_precision_names[precision]; }

void print_command_help(const struct command *command) {
    printf("usage: moekit %s %s\n\n%s\n\n", command->name, command->usage, command->details);
    for (int flag = 0; flag < FLAG_COUNT; flag++) {
        if (!((command->required | command->optional) >> flag & 1)) continue;
        struct flag_help text = command->own_help[flag];
        if (!text.help) text = (struct flag_help){flags[flag].value, flags[flag].help};
        int printed = printf("  --%s %s", flags[flag].name, text.value ? text.value : "");
        printf("%*s%s\n", 26 - printed, "", text.help);
    }
    if (command->print_more_help) command->print_more_help();
}

moekit_status parse_integer(enum flag flag, const char *text, int64_t least, int64_t most,
                            int64_t *value, moekit_error *error) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end > text && !*end && !errno && *value >= least && *value <= most) return MOEKIT_OK;
    return fail_usage(error, "--%s wants a whole number from %" PRId64 " to %" PRId64 ", not '%s'",
                      flags[flag].name, least, most, text);
}

moekit_status parse_real(const struct arguments *arguments, enum flag flag, double least,
                         double most, double *value, moekit_error *error) {
    const char *text = arguments->flags[flag];
    if (!text) return MOEKIT_OK;
    char *end = NULL;
    *value = strtod(text, &end);
    if (end > text && !*end && *value >= least && *value <= most) return MOEKIT_OK;
    return fail_usage(error, "--%s wants a number from %g to %g, not '%s'", flags[flag].name, least,
                      most, text);
}

moekit_status parse_size(const struct arguments *arguments, enum flag flag, bool has_automatic,
                         int64_t *bytes, moekit_error *error) {
    if (!arguments->flags[flag]) return MOEKIT_OK;
    moekit_status status = moekit_parse_memory(arguments->flags[flag], bytes, error);
    if (status == MOEKIT_OK && !*bytes && !has_automatic)
        status = fail_usage(error, "it has no automatic size");
    if (status != MOEKIT_OK) mk_add_context(error, "--%s", flags[flag].name);
    return status;
}

/* Gives 0 if the flag is absent. */
static moekit_status parse_choice(const struct arguments *arguments, enum flag flag,
                                  const char *const *names, int *choice, moekit_error *error) {
    const char *text = arguments->flags[flag];
    char known[128] = "";
    int length = 0;
    for (*choice = 0; names[*choice]; ++*choice) {
        if (!text || !strcmp(text, names[*choice])) return MOEKIT_OK;
        length += snprintf(known + length, sizeof known - length, "%s%s", length ? ", " : "",
                           names[*choice]);
    }
    return fail_usage(error, "--%s has no '%s'; there is: %s", flags[flag].name, text, known);
}

static moekit_status parse_shared_values(struct arguments *arguments, moekit_error *error) {
    const char *const *given = arguments->flags;
    moekit_options *options = &arguments->options;
    if (given[FLAG_LAYER])
        MK_TRY(
            parse_integer(FLAG_LAYER, given[FLAG_LAYER], 0, INT32_MAX, &arguments->layer, error));
    if (given[FLAG_THREADS])
        MK_TRY(parse_integer(FLAG_THREADS, given[FLAG_THREADS], 1, MOEKIT_MAX_THREADS,
                             &options->threads, error));
    int choice = 0;
    MK_TRY(parse_choice(arguments, FLAG_PRECISION, mk_precision_names, &choice, error));
    options->precision = (moekit_precision)choice;
    MK_TRY(parse_choice(arguments, FLAG_QUANTIZE, mk_quantize_names, &choice, error));
    options->quantize = (moekit_quantize)choice;
    MK_TRY(parse_choice(arguments, FLAG_CODEBOOKS, mk_codebooks_names, &choice, error));
    options->codebooks = (moekit_codebooks)choice;
    bool no_packed_file = given[FLAG_PACKED] && !strcmp(given[FLAG_PACKED], "none");
    options->packed = no_packed_file ? "" : given[FLAG_PACKED];
    if (given[FLAG_PACKED] && given[FLAG_PRESET])
        return fail_usage(error, "--packed needs a MODEL, and a preset has none");
    const char *isas[16] = {0};
    for (int i = 0; i + 1 < MK_COUNT(isas); i++) isas[i] = moekit_isa_name(i);
    options->isa = given[FLAG_ISA];
    return parse_choice(arguments, FLAG_ISA, isas, &choice, error);
}

enum { FIRST_FLAG_CODE = 256, OPERAND = 1 };

static const char *operand_name(const struct command *command) {
    return command->operand ? command->operand : "MODEL";
}

static moekit_status take_operand(const struct command *command, struct arguments *arguments,
                                  const char *text, moekit_error *error) {
    if (command->no_operand) return fail_usage(error, "%s takes no '%s'", command->name, text);
    if (arguments->model)
        return fail_usage(error, "one %s is enough: what is '%s'?", operand_name(command), text);
    arguments->model = text;
    return MOEKIT_OK;
}

static bool is_spelled_out(const char *name, int argc, char **argv) {
    for (int i = 1; i < argc; i++)
        if (!strncmp(argv[i], "--", 2) && strcspn(argv[i] + 2, "=") == strlen(name) &&
            !strncmp(argv[i] + 2, name, strlen(name)))
            return true;
    return false;
}

static moekit_status read_flags(const struct command *command, int argc, char **argv,
                                struct arguments *arguments, bool *help, moekit_error *error) {
    /* All flags are listed, or another command's would pass as short for one of this one's. */
    struct option table[FLAG_COUNT + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int flag = 0, listed = 1; flag < FLAG_COUNT; flag++)
        if (!flags[flag].whole || is_spelled_out(flags[flag].name, argc, argv))
            table[listed++] = (struct option){flags[flag].name, flags[flag].value != NULL, NULL,
                                              FIRST_FLAG_CODE + flag};
    for (int code = 0; (code = getopt_long(argc, argv, "-:h", table, NULL)) != -1;) {
        int flag = code - FIRST_FLAG_CODE;
        if (code == 'h') *help = true;
        else if (code == OPERAND) MK_TRY(take_operand(command, arguments, optarg, error));
        else if (code == ':') return fail_usage(error, "%s wants a value", argv[optind - 1]);
        else if (code == '?' && optopt > 0 && optopt < FIRST_FLAG_CODE)
            return fail_usage(error, "unknown option '-%c'", optopt);
        else if (code == '?') return fail_usage(error, "unknown option '%s'", argv[optind - 1]);
        else if (!((command->required | command->optional) >> flag & 1))
            return fail_usage(error, "%s takes no --%s", command->name, flags[flag].name);
        else arguments->flags[flag] = optarg ? optarg : "";
    }
    for (; optind < argc; optind++) MK_TRY(take_operand(command, arguments, argv[optind], error));
    return MOEKIT_OK;
}

moekit_status parse_arguments(const struct command *command, const struct process_group *processes,
                              int argc, char **argv, struct arguments *arguments, bool *help,
                              moekit_error *error) {
    *arguments = (struct arguments){.options = moekit_default_options(), .processes = processes};
    MK_TRY(read_flags(command, argc, argv, arguments, help, error));
    if (*help) return MOEKIT_OK;
    if (!arguments->model && !command->no_operand && !arguments->flags[FLAG_PRESET])
        return fail_usage(error, "%s is missing", operand_name(command));
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        if (command->required >> flag & 1 && !arguments->flags[flag])
            return fail_usage(error, "--%s is missing", flags[flag].name);
    MK_TRY(parse_shared_values(arguments, error));
    if (command->optional & BIT(DEVICE)) MK_TRY(parse_device_flags(arguments, error));
    return command->check ? command->check(arguments, error) : MOEKIT_OK;
}
