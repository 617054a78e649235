/* The layer over the operating system, which must behave alike on each. */
#include "os/atomic_file.h"
#include "os/clock.h"
#include "os/file.h"
#include "os/pages.h"
#include "os/process.h"
#include "os/system.h"
#include "support.h"
#include <errno.h>
#include <stdatomic.h>

/* No single ANSI code page has all of these, and the last is two units of UTF-16. */
#define UNUSUAL "Größe 模型 модель \xF0\x9F\xA6\x99"

#ifdef _WIN32
enum { ON_WINDOWS = true };
#else
enum { ON_WINDOWS = false };
#endif

static bool write_string(FILE *stream, const void *text) { return fputs(text, stream) >= 0; }

static void put(const char *path, const char *text) {
    OK(mk_write_file(path, write_string, text, &failure));
}

static void check_contents(const struct mk_file *file, const char *text) {
    char got[64] = "";
    assert_int_equal(file->bytes, strlen(text));
    OK(mk_file_read(file, 0, file->bytes, got, &failure));
    assert_string_equal(got, text);
}

static void close_file(void *file) { mk_file_close(file); }

static struct mk_file *opened(const char *path) {
    struct mk_file *file = TAKE(struct mk_file, 1);
    OK(mk_file_open(file, path, &failure));
    return at_end(file, close_file);
}

static void remove_file(void *path) { mk_remove_file(path); }

static void check_parts(const char *path, const char *parent, const char *name) {
    char got[MK_PATH_MAX];
    mk_parent_folder(path, got);
    assert_string_equal(got, parent);
    assert_string_equal(mk_base_name(path), name);
}

static void paths_are_split_at_their_systems_separators(void **state) {
    check_parts("name", ".", "name");
    check_parts("a/b//name", "a/b", "name");
    check_parts("a/b/", "a", "");
    check_parts("/name", "/", "name");
    check_parts("/", "/", "");
    if (!ON_WINDOWS) {
        check_parts("C:\\a\\name", ".", "C:\\a\\name");
        return;
    }
    check_parts("C:\\a/b\\name", "C:\\a/b", "name");
    check_parts("C:\\name", "C:\\", "name");
    check_parts("C:name", "C:", "name");
    check_parts("\\\\server\\share\\name", "\\\\server\\share", "name");
    check_parts("\\\\?\\C:\\name", "\\\\?\\C:\\", "name");
}

static void a_name_cannot_leave_its_folder(void **state) {
    const char *const inside[] = {"a", "a/b", "..a", "a../b", "./a"};
    const char *const outside[] = {"", "/a", "..", "../a", "a/../../b", "a//.."};
    const char *const outside_on_windows[] = {"..\\a", "a\\..\\..\\b", "\\a", "C:a", "C:/a"};
    for (int i = 0; i < MK_COUNT(inside); i++) assert_true(mk_stays_in_folder(inside[i]));
    for (int i = 0; i < MK_COUNT(outside); i++) assert_false(mk_stays_in_folder(outside[i]));
    for (int i = 0; i < MK_COUNT(outside_on_windows); i++)
        assert_int_equal(mk_stays_in_folder(outside_on_windows[i]), !ON_WINDOWS);
}

static void long_paths_in_any_script_work(void **state) {
    enum { DEPTH = 20 }; /* far past 260 characters */
    char path[MK_PATH_MAX] = ".";
    for (int i = 0; i < DEPTH; i++) {
        memcpy(path + strlen(path), "/" UNUSUAL, sizeof "/" UNUSUAL);
        assert_true(mk_make_folder(path));
    }
    char name[MK_PATH_MAX + 64];
    snprintf(name, sizeof name, "%s/" UNUSUAL ".npy", path);
    put(name, "line\n\x1A and on"); /* a text stream of Windows would change this */
    struct mk_file file;
    OK(mk_file_open(&file, name, &failure));
    check_contents(&file, "line\n\x1A and on");
    mk_file_close(&file);

    char resolved[MK_PATH_MAX];
    assert_true(mk_resolve_path(name, resolved) && mk_same_file(resolved, name));
    assert_string_equal(resolved + strlen(resolved) - strlen(name + 1), name + 1);
    struct mk_folder_entries entries;
    assert_true(mk_list_folder(path, &entries) && entries.count == 1);
    assert_string_equal(entries.names[0], UNUSUAL ".npy");
    mk_folder_entries_free(&entries);
    assert_true(mk_remove_file(name));
    for (int i = 0; i < DEPTH; i++, *strrchr(path, '/') = '\0') assert_true(mk_remove_folder(path));
}

static void a_folder_is_listed_in_order(void **state) {
    enum { FILES = 20 };
    char name[32];
    assert_true(mk_make_folder("listed") && !mk_make_folder("listed") && errno == EEXIST);
    for (int i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "listed/%02d", i * 7 % FILES);
        put(name, "");
    }
    assert_false(mk_remove_folder("listed"));
    struct mk_folder_entries entries;
    assert_true(mk_list_folder("listed/", &entries) && entries.count == FILES);
    for (int i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "listed/%02d", i);
        assert_string_equal(entries.names[i], mk_base_name(name));
        assert_true(mk_remove_file(name));
    }
    mk_folder_entries_free(&entries);
    assert_true(mk_remove_folder("listed"));
    assert_true(!mk_list_folder("listed", &entries) && errno == ENOENT);
}

static void failures_name_their_cause(void **state) {
    struct mk_file file;
    REFUSED(mk_file_open(&file, "absent", &failure), "absent: No such file");
    REFUSED(mk_file_open(&file, ".", &failure), "not a regular file");
    REFUSED(mk_write_file("absent/file", write_string, "", &failure), "No such file");
    REFUSED(mk_write_file(".", write_string, "", &failure), "Is a directory");
    assert_null(mk_library_open("no-such-library"));
    assert_non_null(strstr(mk_library_error(), "no-such-library"));
}

static void a_device_is_written_directly(void **state) {
    const char *device = ON_WINDOWS ? "NUL" : "/dev/null";
    struct mk_atomic_file file;
    OK(mk_atomic_file_locate(&file, device, &failure));
    assert_true(file.direct);
    put(device, "gone");
    FILE *spool = mk_open_spool(&file);
    assert_true(spool && fputc('x', spool) == 'x' && !fseeko(spool, 0, SEEK_SET));
    assert_true(fgetc(spool) == 'x' && fclose(spool) == 0);
}

/* Wine 8 is like a FAT drive, where an open file cannot be replaced. */
static void a_reader_of_a_replaced_file_keeps_the_old_bytes(void **state) {
    put(at_end("replaced", remove_file), "first");
    put("replaced", "old");
    const struct mk_file *old = opened("replaced");
    bool replaced = mk_write_file("replaced", write_string, "newer", &failure) == MOEKIT_OK;
    assert_true(replaced || (ON_WINDOWS && strstr(failure.message, "cannot write replaced")));
    check_contents(old, "old");
    const struct mk_file *now = opened("replaced");
    check_contents(now, replaced ? "newer" : "old");
    assert_int_equal(mk_same_id(old->id, now->id), !replaced);
}

static void offsets_past_4_gib_can_be_written_read_and_mapped(void **state) {
    enum { BYTES = 3 * MK_DISK_BLOCK };
    const int64_t offset = ((int64_t)1 << 32) + MK_MAPPING_UNIT - MK_DISK_BLOCK;
    const uint8_t *bytes = (const uint8_t *)random_floats(BYTES / sizeof(float), 1);
    int descriptor = mk_open_for_writing(at_end("sparse", remove_file));
    assert_true(mk_write_at(descriptor, offset, BYTES, bytes));
    assert_true(mk_set_length(descriptor, offset + BYTES - 1) && mk_sync(descriptor));
    mk_close(descriptor);
    const struct mk_file *file = opened("sparse");
    assert_int_equal(file->bytes, offset + BYTES - 1);

    struct mk_pages pages;
    assert_true(mk_pages_create_aligned(&pages, MK_HUGE_PAGE));
    assert_int_equal((uintptr_t)pages.data % MK_HUGE_PAGE, 0);
    int64_t got = mk_file_read_direct(file, offset, BYTES, pages.data);
    assert_true(got == BYTES - 1 || (!got && !ON_WINDOWS)); /* tmpfs has no direct reads */
    assert_memory_equal(pages.data, bytes, got);
    OK(mk_file_read(file, offset + 5, BYTES - 6, pages.data, &failure));
    assert_memory_equal(pages.data, bytes + 5, BYTES - 6);
    REFUSED(mk_file_read(file, offset, BYTES, pages.data, &failure), "truncated");
    mk_pages_free(&pages);

    struct mk_mapping mapping;
    REFUSED(mk_file_map(file, offset, BYTES, &mapping, &failure), "truncated");
    OK(mk_file_map(file, offset + 5, BYTES - 6, &mapping, &failure));
    mk_mapping_prefetch(mapping.data, mapping.bytes);
    assert_memory_equal(mapping.data, bytes + 5, BYTES - 6);
    mk_mapping_free(&mapping);
}

static void a_lock_has_one_holder_and_leaves_the_bytes_free(void **state) {
    int first = mk_open_for_writing(at_end("locked", remove_file));
    int second = mk_open_for_writing("locked");
    assert_true(mk_try_lock(first) && !mk_try_lock(second) && mk_write_at(second, 0, 1, "x"));
    mk_close(first);
    assert_true(mk_try_lock(second));
    mk_close(second);
}

static atomic_int holders, overlaps;

static void *take_turns(void *unused) {
    for (int i = 0; i < 10; i++) {
        struct mk_file_lock lock;
        mk_file_lock(&lock, "shared");
        overlaps += holders++ != 0;
        mk_sleep(1e-3);
        holders--;
        mk_file_unlock(&lock);
    }
    return unused;
}

static void the_lock_beside_a_file_is_held_in_turns(void **state) {
    pthread_t threads[3];
    double start = mk_seconds_now();
    for (int i = 0; i < MK_COUNT(threads); i++)
        assert_int_equal(mk_start_background(&threads[i], 0, take_turns, NULL), 0);
    for (int i = 0; i < MK_COUNT(threads); i++) pthread_join(threads[i], NULL);
    assert_true(!overlaps && mk_seconds_now() > start);
    assert_false(mk_path_exists(".moekit-lock-shared"));
}

static void discarding_spares_partial_pages_and_leaves_the_rest_usable(void **state) {
    enum { BYTES = 1 << 20 };
    struct mk_pages pages = {0};
    OK(mk_pages_resize(&pages, BYTES / 2, &failure));
    OK(mk_pages_resize(&pages, BYTES, &failure));
    memset(pages.data, 7, BYTES);
    mk_pages_discard(pages.data + 1, BYTES - 2);
    assert_true(pages.data[0] == 7 && pages.data[BYTES - 1] == 7);
    memset(pages.data, 9, BYTES);
    assert_int_equal(((volatile uint8_t *)pages.data)[BYTES / 2], 9);
    mk_pages_free(&pages);
}

static void the_machine_is_described(void **state) {
    assert_in_range(mk_free_memory(""), 1, mk_total_memory());
    assert_in_range(mk_disk_space_left("."), 1, INT64_MAX - 1);
    assert_true(mk_allowed_cpus() >= 1 && mk_cpu_quota("") >= 1);
    char path[MK_PATH_MAX];
    assert_true(mk_program_path(path));
    assert_string_equal(mk_base_name(path), ON_WINDOWS ? "test_os.exe" : "test_os");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(paths_are_split_at_their_systems_separators),
        TEST(a_name_cannot_leave_its_folder),
        TEST(long_paths_in_any_script_work),
        TEST(a_folder_is_listed_in_order),
        TEST(failures_name_their_cause),
        TEST(a_device_is_written_directly),
        TEST(a_reader_of_a_replaced_file_keeps_the_old_bytes),
        TEST(offsets_past_4_gib_can_be_written_read_and_mapped),
        TEST(a_lock_has_one_holder_and_leaves_the_bytes_free),
        TEST(the_lock_beside_a_file_is_held_in_turns),
        TEST(discarding_spares_partial_pages_and_leaves_the_rest_usable),
        TEST(the_machine_is_described),
    };
    return cmocka_run_group_tests(tests, enter_new_folder, leave_empty_folder);
}
