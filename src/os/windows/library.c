#include "os/process.h"
#include "os/windows/win32.h"
#include <string.h>

const char mk_cuda_library[] = "nvcuda.dll";
const char mk_opencl_library[] = "OpenCL.dll";

static _Thread_local char last_error[256];

/* A bare name is looked for beside the program and in the system's folder, but not in the working
 * folder, which may be a download. */
void *mk_library_open(const char *name) {
    struct mk_wide_path wide;
    bool bare = mk_base_name(name) == name;
    DWORD places = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (bare ? 0 : LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
    bool named = bare ? mk_to_utf16(name, wide.text, MK_PATH_MAX) : mk_widen_path(name, &wide);
    HMODULE library = named ? LoadLibraryExW(wide.text, NULL, places) : NULL;
    DWORD code = GetLastError();
    if (!library && code == ERROR_MOD_NOT_FOUND)
        snprintf(last_error, sizeof last_error, "%s, or a library that it needs, is missing", name);
    else if (!library) snprintf(last_error, sizeof last_error, "%s: Windows error %lu", name, code);
    return library;
}

const char *mk_library_error(void) { return last_error; }

void *mk_library_find(const char *name) {
    wchar_t wide[MAX_PATH];
    HMODULE library = NULL;
    if (mk_to_utf16(name, wide, MAX_PATH))
        GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, wide, &library);
    return library;
}

void *mk_library_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}
