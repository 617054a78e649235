/* What the commands share: their flags, and how they are described. */
#ifndef MK_CLI_COMMAND_H
#define MK_CLI_COMMAND_H

#include "base/error.h"
#include "process_group.h"

enum { EXIT_USAGE = 2 };

enum flag {
    FLAG_LAYER,
    FLAG_INPUT,
    FLAG_OUTPUT,
    FLAG_AGAINST,
    FLAG_EXPERTS,
    FLAG_WEIGHTS,
    FLAG_EXPERTS_OUT,
    FLAG_WEIGHTS_OUT,
    FLAG_TOKEN_IDS,
    FLAG_RESIDUAL,
    FLAG_TOLERANCE,
    FLAG_PRESET,
    FLAG_FORMAT,
    FLAG_TOKENS,
    FLAG_SECONDS,
    FLAG_SKEW,
    FLAG_VERIFY,
    FLAG_EXACT,
    FLAG_JSON,
    FLAG_REPLAY,
    FLAG_MEMORY,
    FLAG_PROFILE,
    FLAG_TRACE,
    FLAG_COUNTERS,
    FLAG_RESIDENT,
    FLAG_RESIDENT_BONUS,
    FLAG_SKIP_BELOW,
    FLAG_PROTECT,
    FLAG_EXACT_TAIL,
    FLAG_PRECISION,
    FLAG_QUANTIZE,
    FLAG_IMATRIX,
    FLAG_PACKED,
    FLAG_CODEBOOKS,
    FLAG_THREADS,
    FLAG_ISA,
    FLAG_UNEQUAL_BITS,
    FLAG_DEVICE,
    FLAG_DEVICE_MEMORY,
    FLAG_DEVICE_CACHE,
    FLAG_FIXED_PLACEMENT,
    FLAG_UPLOAD_TOKENS,
    FLAG_DEVICE_SPEED,
    FLAG_BUS_SPEED,
    FLAG_RAM_SPEED,
    FLAG_DISK_SPEED,
    FLAG_COUNT
};

#define BIT(flag) ((uint64_t)1 << FLAG_##flag)
#define COMPUTE_FLAGS                                                                              \
    (BIT(PRECISION) | BIT(QUANTIZE) | BIT(PACKED) | BIT(CODEBOOKS) | BIT(THREADS) | BIT(ISA) |     \
     BIT(DEVICE) | BIT(DEVICE_MEMORY) | BIT(DEVICE_CACHE) | BIT(FIXED_PLACEMENT) |                 \
     BIT(UPLOAD_TOKENS))

/* The flags that name files. A new one goes here too, or an output could replace its file. */
#define INPUT_FLAGS                                                                                \
    (BIT(INPUT) | BIT(AGAINST) | BIT(EXPERTS) | BIT(WEIGHTS) | BIT(TOKEN_IDS) | BIT(REPLAY) |      \
     BIT(RESIDENT) | BIT(IMATRIX) | BIT(PACKED))
#define OUTPUT_FLAGS (BIT(OUTPUT) | BIT(EXPERTS_OUT) | BIT(WEIGHTS_OUT) | BIT(PROFILE) | BIT(TRACE))

struct arguments {
    const char *model;             /* the operand; NULL if there is none */
    const char *flags[FLAG_COUNT]; /* each one's text; "" for a switch; NULL if not given */
    int64_t layer;
    moekit_options options;
    const struct process_group *processes;
};

struct flag_help {
    const char *value, *help;
};

struct command {
    const char *name, *usage, *summary;
    const char *details;
    const char *operand; /* NULL for MODEL */
    bool no_operand;
    void (*print_more_help)(void);         /* may be NULL */
    uint64_t required, optional;           /* sets of flags */
    struct flag_help own_help[FLAG_COUNT]; /* for flags that mean something else here */

    /* Checks what the parser cannot; may be NULL. Its failures are wrong usage. */
    moekit_status (*check)(const struct arguments *arguments, moekit_error *error);
    moekit_status (*run)(const struct arguments *arguments, moekit_error *error);
};

extern const struct command run_command, inspect_command, bench_command, check_command,
    pack_command, report_command, serve_command, families_command;

#define fail_usage(error, ...) mk_fail(error, MOEKIT_ERR_ARGUMENT, __VA_ARGS__)

/* `argv[0]` is the command's name. Sets `help` in place of parsing if help is asked for. */
moekit_status parse_arguments(const struct command *command, const struct process_group *processes,
                              int argc, char **argv, struct arguments *arguments, bool *help,
                              moekit_error *error);

void print_command_help(const struct command *command);

moekit_status parse_integer(enum flag flag, const char *text, int64_t least, int64_t most,
                            int64_t *value, moekit_error *error);

/* Leaves `value` as it is if the flag was not given. */
moekit_status parse_real(const struct arguments *arguments, enum flag flag, double least,
                         double most, double *value, moekit_error *error);

/* The same for a size of memory. "auto" gives 0, if the flag `has_automatic`. */
moekit_status parse_size(const struct arguments *arguments, enum flag flag, bool has_automatic,
                         int64_t *bytes, moekit_error *error);

const char *flag_name(enum flag flag);
const char *precision_name(moekit_precision precision);

#endif
