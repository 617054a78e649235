#include "os/paths.h"

#include "os/descriptor.h"
#include "os/primitives.h"
#include "os/windows/win32.h"
#include <string.h>
#include <wchar.h>

const char mk_separators[] = "/\\";

size_t mk_root_length(const char *path) {
    size_t length = strspn(path, mk_separators);
    if (length == 2 && path[2] == '?') length = 3 + strspn(path + 3, mk_separators);
    if (path[length] && path[length + 1] == ':')
        length += 2 + strspn(path + length + 2, mk_separators);
    return length;
}

/* Windows counts tenths of microseconds since 1601. */
static int64_t nanoseconds(LARGE_INTEGER time) {
    return (int64_t)(((uint64_t)time.QuadPart - 116444736000000000) * 100);
}

bool mk_descriptor_info(int descriptor, struct mk_file_info *info) {
    HANDLE handle = mk_handle_of(descriptor);
    *info = (struct mk_file_info){.kind = MK_SPECIAL_FILE};
    if (GetFileType(handle) != FILE_TYPE_DISK) return true;
    BY_HANDLE_FILE_INFORMATION facts;
    FILE_BASIC_INFO times;
    if (!GetFileInformationByHandle(handle, &facts) ||
        !GetFileInformationByHandleEx(handle, FileBasicInfo, &times, sizeof times))
        return mk_windows_failed();
    *info = (struct mk_file_info){
        .kind = facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? MK_FOLDER : MK_REGULAR_FILE,
        .bytes = (int64_t)facts.nFileSizeHigh << 32 | facts.nFileSizeLow,
        .modified = nanoseconds(times.LastWriteTime),
        .changed = nanoseconds(times.ChangeTime),
        .id = {facts.dwVolumeSerialNumber,
               (uint64_t)facts.nFileIndexHigh << 32 | facts.nFileIndexLow}};
    return true;
}

/* Such as NUL or a named pipe. It is not opened to find out more, since that would use up the
 * pipe's one connection. */
static bool is_device(const char *path) {
    struct mk_wide_path wide;
    return mk_widen_path(path, &wide) && wide.text[2] == '.';
}

/* Without the flag, a folder cannot be opened. */
static HANDLE open_existing(const char *path, DWORD access, DWORD flags) {
    return mk_open_handle(path, access, OPEN_EXISTING, flags | FILE_FLAG_BACKUP_SEMANTICS);
}

bool mk_path_info(const char *path, struct mk_file_info *info) {
    *info = (struct mk_file_info){.kind = MK_SPECIAL_FILE};
    if (is_device(path)) return true;
    HANDLE handle = open_existing(path, FILE_READ_ATTRIBUTES, 0);
    if (handle == INVALID_HANDLE_VALUE) return false;
    bool known = mk_descriptor_info(mk_descriptor_of(handle), info);
    CloseHandle(handle);
    return known;
}

/* Of a link itself, not of its target. */
static DWORD attributes_of(const char *path) {
    struct mk_wide_path wide;
    if (!mk_widen_path(path, &wide)) return INVALID_FILE_ATTRIBUTES;
    DWORD attributes = GetFileAttributesW(wide.text);
    if (attributes == INVALID_FILE_ATTRIBUTES) mk_windows_failed();
    return attributes;
}

bool mk_path_exists(const char *path) { return attributes_of(path) != INVALID_FILE_ATTRIBUTES; }

bool mk_path_is_link(const char *path) {
    DWORD attributes = attributes_of(path);
    return attributes != INVALID_FILE_ATTRIBUTES && attributes & FILE_ATTRIBUTE_REPARSE_POINT;
}

/* For a folder, the same right allows adding a file. What is merely in use may be free by the time
 * that it is written. */
bool mk_path_is_writable(const char *path) {
    if (is_device(path)) return true;
    HANDLE handle = open_existing(path, FILE_WRITE_DATA, 0);
    return handle == INVALID_HANDLE_VALUE ? errno == EBUSY : CloseHandle(handle);
}

bool mk_resolve_path(const char *path, char resolved[MK_PATH_MAX]) {
    HANDLE handle = open_existing(path, FILE_READ_ATTRIBUTES, 0);
    if (handle == INVALID_HANDLE_VALUE) return false;
    struct mk_wide_path wide;
    DWORD length = GetFinalPathNameByHandleW(handle, wide.text, MK_PATH_MAX, 0);
    CloseHandle(handle);
    /* The drivers of some RAM disks and network drives cannot tell. */
    if ((!length || length >= MK_PATH_MAX) && !mk_widen_path(path, &wide)) return false;
    return mk_narrow_path(wide.text, resolved);
}

bool mk_read_folder(const char *folder, bool (*visit)(const char *name, void *context),
                    void *context) {
    struct mk_wide_path pattern;
    if (!mk_widen_path(folder, &pattern)) return false;
    size_t length = wcslen(pattern.text);
    errno = ENAMETOOLONG;
    if (length >= MK_PATH_MAX) return false;
    wcscat(pattern.text, pattern.text[length - 1] == '\\' ? L"*" : L"\\*");
    WIN32_FIND_DATAW entry;
    HANDLE search = FindFirstFileW(pattern.text, &entry);
    if (search == INVALID_HANDLE_VALUE) /* an empty drive has not even "." */
        return mk_windows_failed() || (errno == ENOENT && mk_path_is_folder(folder));
    bool visited = false;
    do {
        char name[3 * MAX_PATH];
        visited = mk_to_utf8(entry.cFileName, name, sizeof name) && visit(name, context);
    } while (visited && FindNextFileW(search, &entry));
    bool ended = visited && mk_windows_check(GetLastError() == ERROR_NO_MORE_FILES);
    FindClose(search);
    return ended;
}

bool mk_make_folder(const char *path) {
    struct mk_wide_path wide;
    return mk_widen_path(path, &wide) && mk_windows_check(CreateDirectoryW(wide.text, NULL));
}

bool mk_remove_folder(const char *path) {
    struct mk_wide_path wide;
    return mk_widen_path(path, &wide) && mk_windows_check(RemoveDirectoryW(wide.text));
}

bool mk_remove_file(const char *path) {
    struct mk_wide_path wide;
    return mk_widen_path(path, &wide) && mk_windows_check(DeleteFileW(wide.text));
}

/* Unlike MoveFileExW(), this replaces a file that is open. It needs NTFS and Windows 10, and is
 * newer than some versions of MinGW's headers. */
static bool rename_as_posix(const char *from, const struct mk_wide_path *to) {
    enum { RENAME_INFO_EX = 22, REPLACE_IF_EXISTS = 1, POSIX_SEMANTICS = 2 };
    struct {
        DWORD flags;
        HANDLE root;
        DWORD name_bytes;
        struct mk_wide_path name;
    } request = {REPLACE_IF_EXISTS | POSIX_SEMANTICS, NULL,
                 (DWORD)(wcslen(to->text) * sizeof(wchar_t)), *to};
    HANDLE handle = open_existing(from, DELETE, FILE_FLAG_OPEN_REPARSE_POINT);
    if (handle == INVALID_HANDLE_VALUE) return false;
    bool renamed = SetFileInformationByHandle(handle, (FILE_INFO_BY_HANDLE_CLASS)RENAME_INFO_EX,
                                              &request, sizeof request);
    CloseHandle(handle);
    return renamed;
}

/* Virus scanners and indexers open a new file for a moment, and keep it from being renamed. So a
 * refusal is tried again, for about a second in all. */
bool mk_rename(const char *from, const char *to) {
    struct mk_wide_path source;
    struct mk_wide_path target;
    if (!mk_widen_path(from, &source) || !mk_widen_path(to, &target)) return false;
    for (DWORD milliseconds = 1;; milliseconds *= 2) {
        if (rename_as_posix(from, &target) ||
            mk_windows_check(MoveFileExW(source.text, target.text, MOVEFILE_REPLACE_EXISTING)))
            return true;
        if ((errno != EACCES && errno != EBUSY) || milliseconds > 512) return false;
        Sleep(milliseconds);
    }
}

bool mk_exchange_paths(const char *one, const char *other) {
    char aside[MK_PATH_MAX + 8];
    snprintf(aside, sizeof aside, "%s-old", one);
    if (!mk_rename(other, aside)) return false;
    if (mk_rename(one, other)) return mk_rename(aside, one);
    int cause = errno;
    mk_rename(aside, other);
    errno = cause;
    return false;
}

/* A new file takes its rights from its folder. */
bool mk_set_permissions(const char *path, unsigned permissions) {
    (void)path, (void)permissions;
    return true;
}

void mk_sync_folder(const char *folder) {
    HANDLE handle = open_existing(folder, FILE_WRITE_DATA, 0);
    if (handle == INVALID_HANDLE_VALUE) return;
    FlushFileBuffers(handle);
    CloseHandle(handle);
}

void mk_temporary_folder(char folder[MK_PATH_MAX]) {
    wchar_t wide[MK_PATH_MAX];
    DWORD length = GetTempPathW(MK_PATH_MAX, wide);
    if (!length || length >= MK_PATH_MAX || !mk_narrow_path(wide, folder))
        snprintf(folder, MK_PATH_MAX, ".");
}

int64_t mk_disk_space_left(const char *folder) {
    struct mk_wide_path wide;
    ULARGE_INTEGER left;
    if (!mk_widen_path(folder, &wide)) return INT64_MAX;
    size_t length = wcslen(wide.text);
    if (length < MK_PATH_MAX && wide.text[length - 1] != '\\')
        wcscat(wide.text, L"\\"); /* a share needs it */
    return GetDiskFreeSpaceExW(wide.text, &left, NULL, NULL) ? (int64_t)left.QuadPart : INT64_MAX;
}
