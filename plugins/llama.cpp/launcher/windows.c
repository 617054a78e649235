/* with-moekit for Windows: starts a program that uses llama.cpp, with moekit's plug-in.
 *
 * Windows has no preloading, so the plug-in is named in GGML_BACKEND_PATH. A llama.cpp that loads
 * its back ends at run time, as the official builds do, always reads that. One that has them linked
 * in does so only when it is given a tensor override, so it gets one that matches no tensor. */
#include "os/file.h"
#include "os/process.h"
#include "os/windows/win32.h"
#include <stdlib.h>

static _Noreturn void stop(const char *subject, const char *reason) {
    fprintf(stderr, "moekit: not loaded: %s %s\n", subject, reason);
    exit(EXIT_FAILURE);
}

static bool is_set(const char *name) { return GetEnvironmentVariableA(name, NULL, 0) > 1; }

static void set_default(const char *name, const char *value) {
    if (!is_set(name)) SetEnvironmentVariableA(name, value);
}

static bool find_beside(const char *file, const char *name, char path[MK_PATH_MAX]) {
    int folder_bytes = (int)(mk_base_name(file) - file);
    return snprintf(path, MK_PATH_MAX, "%.*s%s", folder_bytes, file, name) < MK_PATH_MAX &&
           mk_path_exists(path);
}

/* It lies beside this program in a build folder, and in libexec once installed. */
static void find_plugin(char plugin[MK_PATH_MAX]) {
    char own[MK_PATH_MAX];
    if (!mk_program_path(own) || !(find_beside(own, "ggml-moekit.dll", plugin) ||
                                   find_beside(own, "../libexec/moekit/ggml-moekit.dll", plugin)))
        stop("ggml-moekit.dll", "is neither beside with-moekit nor in ..\\libexec\\moekit");
}

static bool fits_code_page(const wchar_t *wide) {
    BOOL lossy = FALSE;
    return GetACP() == CP_UTF8 ||
           (WideCharToMultiByte(CP_ACP, WC_NO_BEST_FIT_CHARS, wide, -1, NULL, 0, NULL, &lossy) &&
            !lossy);
}

static bool is_ascii(const wchar_t *wide) {
    while (*wide && *wide < 128) wide++;
    return !*wide;
}

/* ggml reads the variable in the ANSI code page. A path's short form is usually plain ASCII. */
static void name_plugin(const char *plugin) {
    char resolved[MK_PATH_MAX];
    wchar_t wide[MK_PATH_MAX];
    if (!mk_resolve_path(plugin, resolved) || !mk_to_utf16(resolved, wide, MK_PATH_MAX))
        stop(plugin, "cannot be opened");
    if (!is_ascii(wide)) GetShortPathNameW(wide, wide, MK_PATH_MAX);
    if (!fits_code_page(wide))
        stop(plugin, "has characters that llama.cpp cannot read. Install moekit in another folder");
    SetEnvironmentVariableW(L"GGML_BACKEND_PATH", wide);
}

static bool mentions(const char *path, const char *text) {
    struct mk_file file;
    struct mk_mapping mapping = {0};
    if (mk_file_open(&file, path, NULL) == MOEKIT_OK)
        mk_file_map(&file, 0, file.bytes, &mapping, NULL);
    mk_file_close(&file);
    bool found = false;
    for (int64_t at = 0, length = (int64_t)strlen(text); !found && at + length <= mapping.bytes;
         at++)
        found = mapping.data[at] == *text && !memcmp(mapping.data + at, text, length);
    mk_mapping_free(&mapping);
    return found;
}

static void prepare_for(const char *program) {
    /* Of all binaries, only one with ggml's loader inside names that loader's variable. */
    if (mentions(program, "GGML_BACKEND_PATH"))
        stop(program, "has ggml linked into it, out of a plug-in's reach. Use a llama.cpp with "
                      "shared libraries");
    char ggml[MK_PATH_MAX];
    if (!find_beside(program, "ggml.dll", ggml) || !mentions(ggml, "ggml-cpu.dll") ||
        is_set("LLAMA_ARG_OVERRIDE_TENSOR"))
        return;
    set_default("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU");
    fputs("moekit: this llama.cpp has its back ends linked in, so the plug-in is loaded through a "
          "tensor override, which turns --fit off\n",
          stderr);
}

/* The plug-in cannot see these options of llama.cpp's, which keep work away from the GPU. */
static void pass_on_options(int argc, char **argv) {
    const char *device = getenv("LLAMA_ARG_DEVICE");
    bool no_gpu = device && !strcmp(device, "none"), no_offload = false;
    for (int i = 2; i < argc; i++) {
        const char *value = i + 1 < argc ? argv[i + 1] : "";
        if (!strcmp(argv[i], "-dev") || !strcmp(argv[i], "--device"))
            no_gpu |= !strcmp(value, "none");
        if (!strcmp(argv[i], "-nopo") || !strcmp(argv[i], "--no-op-offload"))
            no_offload = strcmp(value, "0") != 0;
    }
    if (no_gpu) set_default("MOEKIT_GPU", "0");
    if (no_offload) set_default("MOEKIT_OFFLOAD", "never");
}

/* A bare name is looked for in the folders of PATH, and then in the working folder. */
static void find_program(const char *name, char path[MK_PATH_MAX]) {
    wchar_t given[MK_PATH_MAX], wide[MK_PATH_MAX];
    if (!mk_to_utf16(name, given, MK_PATH_MAX)) stop(name, "is no name of a program");
    const wchar_t *folders = mk_base_name(name) == name ? _wgetenv(L"PATH") : NULL;
    DWORD length = folders ? SearchPathW(folders, given, L".exe", MK_PATH_MAX, wide, NULL) : 0;
    if (!length) length = SearchPathW(L".", given, L".exe", MK_PATH_MAX, wide, NULL);
    if (!length || length >= MK_PATH_MAX || !mk_narrow_path(wide, path))
        stop(name, "is no program on the PATH or in this folder");
}

int main(int argc, char **argv) {
    mk_prepare_program(&argc, &argv);
    if (argc < 2) {
        fputs("usage: with-moekit PROGRAM [ARGUMENT...], such as: with-moekit llama-server -m "
              "MODEL\n",
              stderr);
        return 2;
    }
    char plugin[MK_PATH_MAX];
    char program[MK_PATH_MAX];
    find_plugin(plugin);
    find_program(argv[1], program);
    name_plugin(plugin);
    prepare_for(program);
    pass_on_options(argc, argv);
    mk_replace_program(program, argv + 1);
    stop(program, "cannot be started");
}
