#include "os/windows/win32.h"

#include "base/numbers.h"
#include <stdio.h>
#include <wchar.h>

bool mk_windows_failed(void) {
    static const struct {
        int number;
        DWORD codes[5];
    } causes[] = {
        {ENOENT,
         {ERROR_FILE_NOT_FOUND, ERROR_PATH_NOT_FOUND, ERROR_INVALID_DRIVE, ERROR_BAD_NETPATH,
          ERROR_BAD_NET_NAME}},
        {EACCES, {ERROR_ACCESS_DENIED, ERROR_DELETE_PENDING, ERROR_PRIVILEGE_NOT_HELD}},
        {EBUSY, {ERROR_SHARING_VIOLATION, ERROR_LOCK_VIOLATION, ERROR_USER_MAPPED_FILE}},
        {EEXIST, {ERROR_FILE_EXISTS, ERROR_ALREADY_EXISTS}},
        {EINVAL, {ERROR_INVALID_NAME, ERROR_BAD_PATHNAME, ERROR_INVALID_PARAMETER}},
        {ENOMEM,
         {ERROR_NOT_ENOUGH_MEMORY, ERROR_OUTOFMEMORY, ERROR_COMMITMENT_LIMIT,
          ERROR_NO_SYSTEM_RESOURCES}},
        {ENOSPC, {ERROR_DISK_FULL, ERROR_HANDLE_DISK_FULL}},
        {ENAMETOOLONG, {ERROR_FILENAME_EXCED_RANGE, ERROR_INSUFFICIENT_BUFFER}},
        {EPIPE, {ERROR_BROKEN_PIPE, ERROR_NO_DATA}},
        {EILSEQ, {ERROR_NO_UNICODE_TRANSLATION}},
        {ENOTDIR, {ERROR_DIRECTORY}},
        {ENOTEMPTY, {ERROR_DIR_NOT_EMPTY}},
        {EROFS, {ERROR_WRITE_PROTECT}},
        {EXDEV, {ERROR_NOT_SAME_DEVICE}},
        {EMFILE, {ERROR_TOO_MANY_OPEN_FILES}},
        {EFBIG, {ERROR_FILE_TOO_LARGE}},
    };
    DWORD code = GetLastError();
    errno = EIO;
    for (int i = 0; code && i < MK_COUNT(causes); i++)
        for (int j = 0; j < MK_COUNT(causes[i].codes); j++)
            if (causes[i].codes[j] == code) errno = causes[i].number;
    return false;
}

bool mk_to_utf16(const char *text, wchar_t *wide, int room) {
    return mk_windows_check(
        MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, room));
}

bool mk_to_utf8(const wchar_t *wide, char *text, int room) {
    return mk_windows_check(WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, room, NULL, NULL));
}

static const wchar_t long_drive[] = L"\\\\?\\", long_share[] = L"\\\\?\\UNC\\";

static bool begins_with(const wchar_t *text, const wchar_t *start) {
    return !wcsncmp(text, start, wcslen(start));
}

bool mk_widen_path(const char *path, struct mk_wide_path *wide) {
    errno = ENOENT;
    if (!*path || !mk_to_utf16(path, wide->text, MK_PATH_MAX)) return false;
    wchar_t full[MK_PATH_MAX];
    DWORD length = GetFullPathNameW(wide->text, MK_PATH_MAX, full, NULL);
    if (!length) return mk_windows_failed();
    errno = ENAMETOOLONG;
    if (length >= MK_PATH_MAX) return false;
    if (length > 3 && full[length - 1] == '\\' && full[length - 2] != ':') full[length - 1] = 0;
    bool prefixed = begins_with(full, long_drive) || begins_with(full, L"\\\\.\\");
    bool shared = !prefixed && begins_with(full, L"\\\\");
    wcscpy(wide->text, prefixed ? L"" : shared ? long_share : long_drive);
    wcscat(wide->text, shared ? full + 2 : full);
    return true;
}

bool mk_narrow_path(const wchar_t *wide, char path[MK_PATH_MAX]) {
    bool shared = begins_with(wide, long_share);
    if (shared) wide += wcslen(long_share) - 2; /* its last two characters become the slashes */
    else if (begins_with(wide, long_drive) && wide[5] == ':') wide += wcslen(long_drive);
    if (!mk_to_utf8(wide, path, MK_PATH_MAX)) return false;
    if (shared) path[0] = '/';
    for (; *path; path++)
        if (*path == '\\') *path = '/';
    return true;
}

HANDLE mk_open_handle(const char *path, DWORD access, DWORD creation, DWORD flags) {
    struct mk_wide_path wide;
    if (!mk_widen_path(path, &wide)) return INVALID_HANDLE_VALUE;
    HANDLE handle = CreateFileW(wide.text, access, MK_SHARE_ALL, NULL, creation, flags, NULL);
    if (handle == INVALID_HANDLE_VALUE) mk_windows_failed();
    return handle;
}
