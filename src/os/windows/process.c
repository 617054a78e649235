#include "os/process.h"

#include "base/numbers.h"
#include "os/clock.h"
#include "os/windows/win32.h"
#include <fcntl.h>
#include <io.h>
#include <signal.h>
#include <stdlib.h>

int mk_process_id(void) { return (int)GetCurrentProcessId(); }

/* NULL is the program. */
static bool find_module_path(HMODULE module, char path[MK_PATH_MAX]) {
    wchar_t wide[MK_PATH_MAX];
    char given[MK_PATH_MAX];
    DWORD length = GetModuleFileNameW(module, wide, MK_PATH_MAX);
    return mk_windows_check(length && length < MK_PATH_MAX) && mk_narrow_path(wide, given) &&
           mk_resolve_path(given, path);
}

bool mk_program_path(char path[MK_PATH_MAX]) { return find_module_path(NULL, path); }

bool mk_own_module_path(char path[MK_PATH_MAX]) {
    static const char inside;
    HMODULE module = NULL;
    return mk_windows_check(GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                                                   GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                                               (const void *)&inside, &module)) &&
           find_module_path(module, path);
}

/* The C library's arguments have lost the characters that the ANSI code page lacks. This is the
 * function that splits them for wmain(). */
int __wgetmainargs(int *argc, wchar_t ***argv, wchar_t ***environment, int expands, int *settings);

static void take_arguments_as_utf8(int *argc, char ***argv) {
    int count = 0;
    wchar_t **wide = NULL;
    if (__wgetmainargs(&count, &wide, &(wchar_t **){0}, false, &(int){0}) != 0) return;
    size_t room = 0;
    for (int i = 0; i < count; i++) room += 3 * wcslen(wide[i]) + 1;
    char **arguments = calloc(1, (count + 1) * sizeof *arguments + room);
    if (!arguments) return;
    char *text = (char *)(arguments + count + 1);
    for (int i = 0; i < count; i++) {
        mk_to_utf8(wide[i], text, (int)(3 * wcslen(wide[i]) + 1));
        arguments[i] = text;
        text += strlen(text) + 1;
    }
    *argc = count;
    *argv = arguments;
}

static UINT earlier_code_page; /* the console's, which outlives the program */

static void restore_code_page(void) {
    fflush(stdout);
    SetConsoleOutputCP(earlier_code_page);
}

void mk_prepare_program(int *argc, char ***argv) {
    take_arguments_as_utf8(argc, argv);
    _setmode(_fileno(stdout), _O_BINARY);
    _setmode(_fileno(stderr), _O_BINARY);
    earlier_code_page = GetConsoleOutputCP();
    if (earlier_code_page && SetConsoleOutputCP(CP_UTF8)) atexit(restore_code_page);
}

bool mk_is_terminal(FILE *stream) {
    HANDLE console = mk_handle_of((int)_get_osfhandle(_fileno(stream)));
    DWORD mode = 0;
    return GetConsoleMode(console, &mode) &&
           SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

/* The C library calls a handler on a new thread, and only once. */
void mk_on_stop_signal(void (*handler)(int number)) {
    static const int numbers[] = {SIGINT, SIGBREAK, SIGTERM};
    for (int i = 0; i < MK_COUNT(numbers); i++)
        if (signal(numbers[i], handler) == SIG_IGN) signal(numbers[i], SIG_IGN);
}

/* Here it is an error like any other already. */
void mk_on_broken_pipe(void (*handler)(int number)) { (void)handler; }

int mk_start_background(pthread_t *thread, size_t stack_bytes, void *(*run)(void *),
                        void *context) {
    (void)stack_bytes; /* Windows would commit a size that is given; the default is only reserved */
    return pthread_create(thread, NULL, run, context);
}

void mk_yield(void) { SwitchToThread(); }

void mk_sleep(double seconds) { Sleep((DWORD)ceil(seconds * 1000)); }

double mk_seconds_now(void) {
    LARGE_INTEGER ticks;
    LARGE_INTEGER per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

void mk_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    (void)before, (void)in_parent, (void)in_child;
}

bool mk_is_forked_main_thread(void) { return false; }
