/* Windows has no exec, so a process waits for its replacement, and ends as that did. */
#include "os/process.h"
#include "os/windows/win32.h"
#include <stdlib.h>

enum { MOST_CHARACTERS = 32767 }; /* in a command line */

/* Quotes an argument as the C library will split it, and returns the end. Backslashes are plain,
 * except before a quote. `out` needs room for twice the argument and three more bytes. */
static char *quote(const char *argument, char *out) {
    bool quoted = !*argument || strpbrk(argument, " \t\n\v\"");
    if (quoted) *out++ = '"';
    for (size_t backslashes = 0;; argument++) {
        size_t more = *argument == '"' ? backslashes + 1 : !*argument && quoted ? backslashes : 0;
        out = (char *)memset(out, '\\', more) + more;
        if (!*argument) break;
        backslashes = *argument == '\\' ? backslashes + 1 : 0;
        *out++ = *argument;
    }
    if (quoted) *out++ = '"';
    *out++ = ' ';
    return out;
}

static bool join(char **argv, wchar_t line[MOST_CHARACTERS]) {
    size_t room = 1;
    for (int i = 0; argv[i]; i++) room += 2 * strlen(argv[i]) + 3;
    char *text = calloc(room, 1);
    if (!text) return false;
    char *end = text;
    for (int i = 0; argv[i]; i++) end = quote(argv[i], end);
    if (end > text) end[-1] = '\0';
    bool fits = mk_to_utf16(text, line, MOST_CHARACTERS);
    free(text);
    return fits;
}

static BOOL WINAPI ignore_event(DWORD event) { return event <= CTRL_BREAK_EVENT; }

/* Ctrl-C is left to the child, which ends if this process is killed. */
static bool run_and_wait(const wchar_t *program, wchar_t *command_line, DWORD *status) {
    STARTUPINFOW startup = {.cb = sizeof startup,
                            .dwFlags = STARTF_USESTDHANDLES,
                            .hStdInput = GetStdHandle(STD_INPUT_HANDLE),
                            .hStdOutput = GetStdHandle(STD_OUTPUT_HANDLE),
                            .hStdError = GetStdHandle(STD_ERROR_HANDLE)};
    PROCESS_INFORMATION child;
    if (!CreateProcessW(program, command_line, NULL, NULL, TRUE, CREATE_SUSPENDED, NULL, NULL,
                        &startup, &child))
        return mk_windows_failed();
    /* The child's own children are no part of the job, so a server that it starts may outlive it.
     */
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags =
                                                       JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE |
                                                       JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK};
    HANDLE job = CreateJobObjectW(NULL, NULL);
    SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
    AssignProcessToJobObject(job, child.hProcess);
    SetConsoleCtrlHandler(ignore_event, TRUE);
    ResumeThread(child.hThread);
    WaitForSingleObject(child.hProcess, INFINITE);
    bool ended = mk_windows_check(GetExitCodeProcess(child.hProcess, status));
    CloseHandle(child.hThread);
    CloseHandle(child.hProcess);
    CloseHandle(job);
    return ended;
}

void mk_replace_program(const char *path, char **argv) {
    static wchar_t line[MOST_CHARACTERS];
    char program[MK_PATH_MAX + 4];
    snprintf(program, sizeof program, "%s.exe", path);
    /* Without the prefix of a long path, which the child would take for part of its own. */
    wchar_t wide[MK_PATH_MAX];
    DWORD status = 0;
    if (mk_to_utf16(mk_path_exists(program) ? program : path, wide, MK_PATH_MAX) &&
        join(argv, line) && run_and_wait(wide, line, &status))
        exit((int)status);
}
