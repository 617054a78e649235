#include "os/file_window.h"

#include "base/numbers.h"
#include "os/system.h"

/* Buffered reads are small, so that the bytes are still in the core's cache when they are used.
 * Direct reads are large, because disks are faster that way. */
enum { BUFFERED_BYTES = 128 << 10, DIRECT_BYTES = MK_HUGE_PAGE - MK_DISK_BLOCK };

static int64_t read_ahead(const struct mk_file_window *window) {
    return window->direct ? DIRECT_BYTES : BUFFERED_BYTES;
}

static moekit_status fill(struct mk_file_window *window, const struct mk_file *file, int64_t begin,
                          int64_t end, moekit_error *error) {
    if (window->direct) begin -= begin % MK_DISK_BLOCK;
    int64_t blocks = mk_round_up(end - begin, MK_DISK_BLOCK);
    window->file = NULL;
    int64_t room = window->direct ? mk_round_up(blocks, MK_HUGE_PAGE) : blocks;
    if (room > window->capacity) {
        mk_file_window_free(window);
        window->data = mk_pool_allocate(window->pool, room);
        if (!window->data) return mk_fail_memory(error, "reading a matrix");
        window->capacity = room;
    }
    /* A buffered read fetches whatever the direct read did not, or reports why it cannot be
     * read. */
    int64_t got = window->direct ? mk_file_read_direct(file, begin, blocks, window->data) : 0;
    MK_TRY(mk_file_read(file, begin + got, end - begin - got, window->data + got, error));
    window->bytes_read += mk_max(got, end - begin);
    window->file = file;
    window->begin = begin;
    window->end = end;
    return MOEKIT_OK;
}

moekit_status mk_file_window_view(struct mk_file_window *window, const struct mk_file *file,
                                  int64_t offset, int64_t bytes, int64_t limit,
                                  const uint8_t **view, moekit_error *error) {
    if (window->file != file || offset < window->begin || offset + bytes > window->end) {
        int64_t end = mk_max(offset + bytes, mk_min(limit, offset + read_ahead(window)));
        MK_TRY(fill(window, file, offset, end, error));
    }
    *view = window->data + (offset - window->begin);
    return MOEKIT_OK;
}

moekit_status mk_file_window_copy(struct mk_file_window *window, const struct mk_file *file,
                                  int64_t offset, int64_t bytes, uint8_t *out,
                                  moekit_error *error) {
    for (int64_t done = 0; done < bytes; done += read_ahead(window)) {
        int64_t count = mk_min(read_ahead(window), bytes - done);
        const uint8_t *view = NULL;
        MK_TRY(mk_file_window_view(window, file, offset + done, count, 0, &view, error));
        memcpy(out + done, view, count);
    }
    return MOEKIT_OK;
}

void mk_file_window_free(struct mk_file_window *window) {
    mk_pool_release(window->pool, window->data);
    window->data = NULL;
    window->file = NULL;
    window->capacity = 0;
}
