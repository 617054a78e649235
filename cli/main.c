#include "base/numbers.h"
#include "checkpoint/paths.h"
#include "command.h"
#include "device.h"
#include "hub.h"
#include "launcher.h"
#include "mpi/world.h"
#include "os/process.h"
#include "overwrites.h"
#include "progress.h"
#include <errno.h>
#include <moekit/cluster.h>
#include <stdio.h>
#include <stdlib.h>

static const struct command *const commands[] = {&run_command,   &inspect_command, &bench_command,
                                                 &check_command, &pack_command,    &report_command,
                                                 &serve_command, &families_command};

static const struct command *command_named(const char *name) {
    for (int i = 0; i < MK_COUNT(commands); i++)
        if (!strcmp(name, commands[i]->name)) return commands[i];
    return NULL;
}

static void print_help(FILE *stream) {
    fputs(
        "usage: moekit COMMAND MODEL [options]\n"
        "       moekit report TRACE [options]\n"
        "       moekit families [--json]\n\n"
        "Runs the Mixture-of-Experts layers of a checkpoint. MODEL is a GGUF file (any part of a\n"
        "split one), a checkpoint folder, or a safetensors or index file in one. If moekit was\n"
        "installed with pip, it can also be a Hugging Face id: OWNER/NAME[/FILE.gguf].\n\n",
        stream);
    for (int i = 0; i < MK_COUNT(commands); i++)
        fprintf(stream, "  %-9s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n'moekit COMMAND --help' lists a command's options. With no model at hand, try\n"
          "'moekit bench --preset qwen3-30b-a3b'.\n"
          "Exit status: 0, 1 for a failure, 2 for wrong usage.\n",
          stream);
}

static void print_version(void) {
    printf("moekit %s\ninstruction sets:", moekit_version());
    for (int i = 0; moekit_isa_name(i); i++) printf(" %s", moekit_isa_name(i));
    putchar('\n');
}

static int run(const struct command *command, const struct process_group *processes, int argc,
               char **argv) {
    moekit_error error;
    struct arguments arguments;
    bool help = false;
    if (parse_arguments(command, processes, argc, argv, &arguments, &help, &error) != MOEKIT_OK) {
        fprintf(stderr, "moekit: %s\nTry 'moekit %s --help'.\n", error.message, command->name);
        return EXIT_USAGE;
    }
    if (help) {
        print_command_help(command);
        return EXIT_SUCCESS;
    }
    bool is_id = !command->operand && arguments.model && is_model_id(arguments.model);
    if (is_id && processes == &single_process) hand_over_to_hub(arguments.model, argc, argv);
    if (refuse_overwrites(command, &arguments, &error) == MOEKIT_OK &&
        run_with_device(command, &arguments, &error) == MOEKIT_OK)
        return EXIT_SUCCESS;
    progress_clear();
    fflush(stdout);
    fprintf(stderr, "moekit: %s\n", error.message);
    if (is_id && !mk_has_suffix(arguments.model, ".gguf"))
        fprintf(stderr, "For a Hugging Face model, name the folder that 'hf download %s' gives.\n",
                arguments.model);
    return EXIT_FAILURE;
}

static int dispatch(const struct process_group *processes, int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    const struct command *command = command_named(argv[1]);
    if (command) return run(command, processes, argc - 1, argv + 1);
    if (!strcmp(argv[1], "--version")) {
        print_version();
    } else if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        command = argc > 2 ? command_named(argv[2]) : NULL;
        if (command) print_command_help(command);
        else print_help(stdout);
    } else {
        moekit_error error;
        mk_set_error(&error, MOEKIT_ERR_ARGUMENT, "unknown command '%s'", argv[1]);
        fprintf(stderr, "moekit: %s\nTry 'moekit --help'.\n", error.message);
        return EXIT_USAGE;
    }
    return EXIT_SUCCESS;
}

static int run_program(const struct process_group *processes, int argc, char **argv) {
    int status = dispatch(processes, argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout)) return status;
    fprintf(stderr, "moekit: cannot write to standard output: %s\n", strerror(errno));
    return EXIT_FAILURE;
}

int main(int argc, char **argv) {
    mk_prepare_program(&argc, &argv);
    /* A server needs only the cluster's transport, which starts MPI itself. */
    if (argc > 1 && !strcmp(argv[1], serve_command.name))
        return run_program(&single_process, argc, argv);
#ifdef MK_WITH_MPI
    return run_on_all_ranks(run_program, argc, argv);
#else
    return moekit_launched_ranks() > 1 ? hand_over_to_mpi(argv)
                                       : run_program(&single_process, argc, argv);
#endif
}
