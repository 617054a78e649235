/* What the files of this folder share: Windows' header, and its forms of paths, errors and
 * handles. */
#ifndef MK_OS_WINDOWS_WIN32_H
#define MK_OS_WINDOWS_WIN32_H

#include "os/paths.h"
#include <errno.h>
#include <windows.h>

/* Sets errno from GetLastError(), and returns false. */
bool mk_windows_failed(void);

/* Returns `succeeded`, with errno set if that is false. */
static inline bool mk_windows_check(BOOL succeeded) { return succeeded || mk_windows_failed(); }

/* These two convert text. They set errno if it is invalid or does not fit. */
bool mk_to_utf16(const char *text, wchar_t *wide, int room);
bool mk_to_utf8(const wchar_t *wide, char *text, int room);

/* An absolute path that begins with \\?\, which lifts the limit of 260 characters, or else with
 * \\.\, which makes it a device or a pipe. */
struct mk_wide_path {
    wchar_t text[MK_PATH_MAX + 8];
};

bool mk_widen_path(const char *path, struct mk_wide_path *wide);

/* Gives a path in the form of mk_resolve_path(). */
bool mk_narrow_path(const wchar_t *wide, char path[MK_PATH_MAX]);

/* As on other systems, an open file can still be written, renamed and removed. */
enum { MK_SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

/* CreateFileW() with that sharing. Returns INVALID_HANDLE_VALUE, with errno set, if it fails. */
HANDLE mk_open_handle(const char *path, DWORD access, DWORD creation, DWORD flags);

/* A descriptor is a handle. Windows promises that 32 bits hold one, and its invalid value is -1. */
static inline HANDLE mk_handle_of(int descriptor) { return LongToHandle(descriptor); }
static inline int mk_descriptor_of(HANDLE handle) { return HandleToLong(handle); }

#endif
