/* Files are opened for overlapped I/O. Windows would otherwise let only one thread at a time use a
 * handle. */
#include "os/descriptor.h"

#include "base/numbers.h"
#include "os/windows/win32.h"
#include <fcntl.h>
#include <io.h>

int mk_open_for_reading(const char *path) {
    return mk_descriptor_of(mk_open_handle(path, GENERIC_READ, OPEN_EXISTING,
                                           FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS));
}

int mk_open_for_writing(const char *path) {
    return mk_descriptor_of(
        mk_open_handle(path, GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS, FILE_FLAG_OVERLAPPED));
}

void mk_close(int descriptor) { CloseHandle(mk_handle_of(descriptor)); }

/* Reads or writes once, and waits for it. Returns how many bytes that took, or -1. */
static int64_t transfer(HANDLE file, bool writing, int64_t offset, int64_t bytes, void *data) {
    OVERLAPPED request = {.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    if (!mk_windows_check(request.hEvent != NULL)) return -1;
    request.Offset = (DWORD)offset;
    request.OffsetHigh = (DWORD)(offset >> 32);
    DWORD count = (DWORD)mk_min(bytes, 1 << 30);
    bool begun = (writing ? WriteFile(file, data, count, NULL, &request)
                          : ReadFile(file, data, count, NULL, &request)) ||
                 GetLastError() == ERROR_IO_PENDING;
    int64_t result = -1;
    if (begun && GetOverlappedResult(file, &request, &count, TRUE)) result = count;
    else if (GetLastError() == ERROR_HANDLE_EOF) result = 0;
    else mk_windows_failed();
    CloseHandle(request.hEvent);
    return result;
}

int64_t mk_read_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    return transfer(mk_handle_of(descriptor), false, offset, bytes, out);
}

/* Buffering belongs to a handle, so each read takes a second one. */
int64_t mk_read_direct_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    HANDLE direct = ReOpenFile(mk_handle_of(descriptor), GENERIC_READ, MK_SHARE_ALL,
                               FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING);
    if (direct == INVALID_HANDLE_VALUE) return 0;
    int64_t got = transfer(direct, false, offset, bytes, out);
    CloseHandle(direct);
    return mk_max(got, 0);
}

bool mk_write_at(int descriptor, int64_t offset, int64_t bytes, const void *from) {
    for (int64_t done = 0; done < bytes;) {
        int64_t put = transfer(mk_handle_of(descriptor), true, offset + done, bytes - done,
                               (char *)from + done);
        if (put == 0) errno = ENOSPC;
        if (put <= 0) return false;
        done += put;
    }
    return true;
}

bool mk_set_length(int descriptor, int64_t bytes) {
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = bytes};
    return mk_windows_check(
        SetFileInformationByHandle(mk_handle_of(descriptor), FileEndOfFileInfo, &end, sizeof end));
}

bool mk_sync(int descriptor) {
    return mk_windows_check(FlushFileBuffers(mk_handle_of(descriptor)));
}

/* Windows' locks keep others from the bytes that they cover, so this one is far past the end. */
bool mk_try_lock(int descriptor) {
    OVERLAPPED place = {0};
    place.OffsetHigh = 1 << 30;
    return LockFileEx(mk_handle_of(descriptor), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY,
                      0, 1, 0, &place) ||
           GetLastError() != ERROR_LOCK_VIOLATION;
}

void *mk_map_descriptor(int descriptor, int64_t offset, int64_t bytes) {
    HANDLE section = CreateFileMappingW(mk_handle_of(descriptor), NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mk_windows_check(section != NULL)) return NULL;
    void *data = MapViewOfFile(section, FILE_MAP_READ, (DWORD)(offset >> 32), (DWORD)offset, bytes);
    mk_windows_check(data != NULL);
    CloseHandle(section); /* the view keeps it */
    return data;
}

void mk_unmap_descriptor(void *data, int64_t bytes) {
    (void)bytes;
    UnmapViewOfFile(data);
}

void mk_mapping_prefetch(const void *data, int64_t bytes) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)data, bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

/* The stream owns the handle, even if it cannot be made. */
static FILE *stream_of(HANDLE handle, const char *mode) {
    if (handle == INVALID_HANDLE_VALUE) return NULL;
    int number = _open_osfhandle((intptr_t)handle, _O_BINARY | _O_NOINHERIT);
    FILE *stream = number < 0 ? NULL : _fdopen(number, mode);
    if (number < 0) CloseHandle(handle);
    else if (!stream) _close(number);
    return stream;
}

FILE *mk_open_stream(const char *path, enum mk_opening opening) {
    if (opening == MK_CREATE_SCRATCH)
        return stream_of(mk_open_handle(path, GENERIC_READ | GENERIC_WRITE, CREATE_NEW,
                                        FILE_FLAG_DELETE_ON_CLOSE | FILE_ATTRIBUTE_HIDDEN),
                         "w+b");
    DWORD creation = opening == MK_CREATE_NEW ? CREATE_NEW : CREATE_ALWAYS;
    return stream_of(mk_open_handle(path, GENERIC_WRITE, creation, 0), "wb");
}

/* Devices and pipes have no identity here. They are written directly in any case. */
bool mk_is_standard_output(const char *path) {
    struct mk_file_info ours;
    struct mk_file_info named;
    return mk_descriptor_info(mk_descriptor_of(GetStdHandle(STD_OUTPUT_HANDLE)), &ours) &&
           ours.kind == MK_REGULAR_FILE && mk_path_info(path, &named) &&
           mk_same_id(ours.id, named.id);
}

FILE *mk_open_standard_output(void) {
    HANDLE self = GetCurrentProcess();
    HANDLE copy = NULL;
    bool copied = mk_windows_check(DuplicateHandle(self, GetStdHandle(STD_OUTPUT_HANDLE), self,
                                                   &copy, 0, FALSE, DUPLICATE_SAME_ACCESS));
    return copied ? stream_of(copy, "wb") : NULL;
}

bool mk_sync_stream(FILE *stream) {
    return fflush(stream) == 0 && mk_sync((int)_get_osfhandle(_fileno(stream)));
}

void mk_lock_stream(FILE *stream) { _lock_file(stream); }

void mk_unlock_stream(FILE *stream) { _unlock_file(stream); }

/* The lock is a handle that shares nothing. Its file goes when it is closed, even by a kill. While
 * the file is going, opening it is denied as it would be in a read-only folder, but not for long.
 */
int mk_lock_path(const char *path) {
    enum { MOST_DENIALS = 50 };
    struct mk_wide_path wide;
    if (!mk_widen_path(path, &wide)) return -1;
    for (int denials = 0;; Sleep(1)) {
        HANDLE handle = CreateFileW(wide.text, GENERIC_READ | GENERIC_WRITE, 0, NULL, OPEN_ALWAYS,
                                    FILE_FLAG_DELETE_ON_CLOSE, NULL);
        if (mk_windows_check(handle != INVALID_HANDLE_VALUE)) return mk_descriptor_of(handle);
        denials = errno == EACCES ? denials + 1 : 0;
        if ((errno != EBUSY && errno != EACCES) || denials == MOST_DENIALS) return -1;
    }
}

void mk_unlock_path(const char *path, int descriptor) {
    (void)path;
    mk_close(descriptor);
}
