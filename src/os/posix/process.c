#include "os/process.h"

#include "os/clock.h"
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int mk_process_id(void) { return getpid(); }

void mk_prepare_program(int *argc, char ***argv) { (void)argc, (void)argv; }

void mk_replace_program(const char *path, char **argv) { execv(path, argv); }

bool mk_is_terminal(FILE *stream) { return isatty(fileno(stream)); }

static void handle_once(int number, void (*handler)(int number)) {
    struct sigaction once = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct sigaction before;
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(number, &once, NULL);
}

void mk_on_stop_signal(void (*handler)(int number)) {
    handle_once(SIGINT, handler);
    handle_once(SIGTERM, handler);
    handle_once(SIGHUP, handler);
}

void mk_on_broken_pipe(void (*handler)(int number)) {
    handle_once(SIGPIPE, handler);
    signal(SIGXFSZ, SIG_IGN);
}

int mk_start_background(pthread_t *thread, size_t stack_bytes, void *(*run)(void *),
                        void *context) {
    pthread_attr_t attributes;
    int fault = pthread_attr_init(&attributes);
    if (fault) return fault;
#ifdef __APPLE__ /* whose threads would get only 512 KiB */
    if (!stack_bytes) stack_bytes = 8 << 20;
#endif
    if (stack_bytes) pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    fault = pthread_create(thread, &attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    pthread_attr_destroy(&attributes);
    return fault;
}

void mk_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    pthread_atfork(before, in_parent, in_child);
}

void mk_yield(void) { sched_yield(); }

void mk_sleep(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}

double mk_seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* For a program, dladdr() may give only the word that started it. */
bool mk_own_module_path(char path[MK_PATH_MAX]) {
    static const char marker = 0;
    Dl_info module;
    bool named = dladdr(&marker, &module) && strchr(module.dli_fname, '/');
    return (named && mk_resolve_path(module.dli_fname, path)) || mk_program_path(path);
}

void *mk_library_open(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

const char *mk_library_error(void) { return dlerror(); }

void *mk_library_symbol(void *library, const char *name) { return dlsym(library, name); }
