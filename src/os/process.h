/* The running process: its identity, its threads, its signals and the libraries that it loads. */
#ifndef MK_OS_PROCESS_H
#define MK_OS_PROCESS_H

#include "os/paths.h"
#include <pthread.h>
#include <stdio.h>

int mk_process_id(void);

/* Finds the path of the running program, with links resolved. */
bool mk_program_path(char path[MK_PATH_MAX]);

/* The same for the shared library that holds this code, or else the program. */
bool mk_own_module_path(char path[MK_PATH_MAX]);

/* A program's main() calls this first. On Windows it makes the arguments and the console UTF-8,
 * and the standard streams binary. */
void mk_prepare_program(int *argc, char ***argv);

/* Runs another program in this one's place. On Windows its path may lack the ".exe". Returns only
 * if it cannot, with errno set. */
void mk_replace_program(const char *path, char **argv);

/* Whether a person reads the stream, on a terminal that understands escape sequences. */
bool mk_is_terminal(FILE *stream);

/* Calls `handler` for the first signal that asks the program to stop, such as Ctrl-C or SIGTERM. A
 * second one ends the program. A signal that is ignored, as under nohup, stays so. */
void mk_on_stop_signal(void (*handler)(int number));

/* The same for a write to a closed pipe. A limit on file size becomes an error like any other. */
void mk_on_broken_pipe(void (*handler)(int number));

/* Starts a thread that takes no signals, since those are for the host's own threads. `stack_bytes`
 * is a wish, and 0 is the system's default. Returns an error number, or 0. */
int mk_start_background(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *context);

/* Lets another thread have this CPU, if one is waiting. */
void mk_yield(void);
void mk_sleep(double seconds);

/* As pthread_atfork(), on the systems that have forks. */
void mk_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* Whether the calling thread is the first of a process that was forked and has not called exec. */
bool mk_is_forked_main_thread(void);

/* Loads a shared library for good. Returns NULL if it cannot, and mk_library_error() says why. */
void *mk_library_open(const char *name);
const char *mk_library_error(void);

/* Returns a library that the process has loaded already, from any folder, and keeps it loaded.
 * NULL if there is none whose file has this name. */
void *mk_library_find(const char *name);

/* Returns NULL if the library has no such symbol. */
void *mk_library_symbol(void *library, const char *name);

/* The names of the GPU drivers' libraries. */
extern const char mk_cuda_library[], mk_opencl_library[];

#endif
