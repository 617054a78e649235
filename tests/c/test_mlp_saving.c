/* Saves are atomic. The linker routes each of a save's steps through here, to look at the folder as
 * a kill at that moment would leave it, and to make the step fail. */
#include "checkpoint/safetensors.h"
#include "mlp_support.h"
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

static const char FOLDER[] = "model";

static struct watch {
    const moekit_mlp *before, *after; /* the first may be NULL */
    int steps, failing;
} watch;

/* NULL for a folder with no model that opens. */
static bool folder_holds(const moekit_mlp *wanted) {
    moekit_mlp *mlp;
    if (moekit_mlp_open(FOLDER, NULL, &mlp, NULL) != MOEKIT_OK) return !wanted;
    bool same = wanted && mlp->spec.top_k == wanted->spec.top_k &&
                mk_to_bits(mlp->spec.epsilon) == mk_to_bits(wanted->spec.epsilon) &&
                !memcmp(mlp->values, wanted->values, mk_mlp_floats(&mlp->spec) * sizeof(float));
    moekit_mlp_free(mlp);
    return same;
}

static bool step_fails(void) {
    if (!watch.after) return false;
    assert_true(folder_holds(watch.before) || folder_holds(watch.after));
    errno = ENOSPC;
    return ++watch.steps == watch.failing;
}

static const moekit_mlp *intruder; /* is saved between a reader's two files */

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(mk_rename) __real_mk_rename, __real_mk_exchange_paths;
__typeof__(mk_safetensors_add) __real_mk_safetensors_add;

bool __wrap_mk_sync_stream(FILE *stream) { return fflush(stream) == 0 && !step_fails(); }

void __wrap_mk_sync_folder(const char *folder) { step_fails(); }

bool __wrap_mk_rename(const char *from, const char *to) {
    return !step_fails() && __real_mk_rename(from, to);
}

bool __wrap_mk_exchange_paths(const char *one, const char *other) {
    return !step_fails() && __real_mk_exchange_paths(one, other);
}

moekit_status __wrap_mk_safetensors_add(struct mk_checkpoint *checkpoint, const char *path,
                                        moekit_error *error) {
    if (intruder) OK(moekit_mlp_save(intruder, FOLDER, &failure));
    intruder = NULL;
    return __real_mk_safetensors_add(checkpoint, path, error);
}
// NOLINTEND(bugprone-reserved-identifier)

// NOLINTNEXTLINE(misc-no-recursion)
static void walk(const char *path, void (*visit)(const char *path)) {
    struct mk_folder_entries entries = {0};
    if (!mk_path_is_link(path)) mk_list_folder(path, &entries);
    for (int i = 0; i < entries.count; i++) {
        char inner[MK_PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, entries.names[i]);
        walk(inner, visit);
    }
    mk_folder_entries_free(&entries);
    visit(path);
}

static void remove_entry(const char *path) {
    if (!mk_remove_file(path)) mk_remove_folder(path);
}

static void remove_tree(const char *path) { walk(path, remove_entry); }

static void refuse_temporary(const char *path) { assert_null(strstr(path, ".moekit-")); }

static void write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* Of one shape, so that a mixture of two would open. */
static moekit_mlp *variant(int64_t top_k, float mark) {
    moekit_mlp_spec spec = small_spec();
    spec.top_k = top_k;
    spec.epsilon = 1.0F / 3;
    moekit_mlp *mlp = mlp_of(spec, moekit_default_options());
    mlp->values[mk_mlp_floats(&spec) - 1] = mark;
    return mlp;
}

/* Fails each step in turn, and at last none. */
static void check_save(bool has_folder, const moekit_mlp *before, const moekit_mlp *after) {
    int refusals = 0;
    for (bool all_tried = false; !all_tried;) {
        remove_tree(FOLDER);
        if (has_folder) assert_true(mk_make_folder(FOLDER) && mk_set_permissions(FOLDER, 0750));
        if (before) OK(moekit_mlp_save(before, FOLDER, &failure));
        watch = (struct watch){before, after, .failing = watch.failing + 1};
        bool saved = moekit_mlp_save(after, FOLDER, &failure) == MOEKIT_OK;
        watch.after = NULL;
        all_tried = watch.steps < watch.failing;
        refusals += !saved;
        assert_true(saved || (!all_tried && strstr(failure.message, strerror(ENOSPC))));
        assert_true(folder_holds(saved ? after : before));
        assert_int_equal(access("model/config.json", F_OK) == 0, saved || before);
        walk(".", refuse_temporary);
    }
    watch.failing = 0;
    assert_true(refusals >= 2);
#ifndef _WIN32
    struct mk_file_info info;
    assert_true(mk_path_info(FOLDER, &info) && (!has_folder || (info.permissions & 0777) == 0750));
#endif
}

static void a_new_folder(void **state) { check_save(false, NULL, variant(2, 1)); }
static void an_empty_folder(void **state) { check_save(true, NULL, variant(2, 1)); }
static void over_the_same_config(void **state) { check_save(true, variant(2, 1), variant(2, 2)); }
static void over_another_config(void **state) { check_save(true, variant(1, 1), variant(2, 2)); }

static void a_reader_never_mixes_two_saves(void **state) {
    remove_tree(FOLDER);
    OK(moekit_mlp_save(variant(1, 1), "model/", &failure));
    const moekit_mlp *newer = intruder = variant(2, 2);
    assert_true(folder_holds(newer));
}

static void a_link_stays_a_link(void **state) {
#ifdef _WIN32 /* where making a link takes a privilege */
    skip();
#else
    remove_tree(FOLDER);
    OK(moekit_mlp_save(variant(1, 1), FOLDER, &failure));
    assert_int_equal(symlink(FOLDER, "latest"), 0);
    OK(moekit_mlp_save(variant(2, 2), "latest", &failure));
    assert_true(folder_holds(variant(2, 2)));
    assert_true(mk_remove_file("latest"));
#endif
}

static void what_killed_saves_left_is_no_obstacle(void **state) {
    remove_tree(FOLDER);
    OK(moekit_mlp_save(variant(1, 1), FOLDER, &failure));
    write_text("model/.moekit-12-0", "half a file");
    assert_true(mk_make_folder("model/.moekit-13-0"));
    write_text("model/.moekit-13-0/.moekit-13-1", "half a file");
    OK(moekit_mlp_save(variant(2, 2), FOLDER, &failure));
    assert_true(folder_holds(variant(2, 2)));
    walk(".", refuse_temporary);
    write_text("model/.moekit-notes", "mine");
    REFUSED(moekit_mlp_save(variant(1, 1), FOLDER, &failure), "would lose '.moekit-notes'");
}

static void nothing_else_is_lost(void **state) {
    remove_tree(FOLDER);
    moekit_mlp *mlp = variant(2, 1);
    OK(moekit_mlp_save(mlp, FOLDER, &failure));
    assert_int_equal(chdir(FOLDER), 0);
    moekit_status status = moekit_mlp_save(variant(1, 2), ".", &failure);
    assert_int_equal(chdir(".."), 0);
    REFUSED(status, "the working folder");
    write_text("model/notes.txt", "mine");
    OK(moekit_mlp_save(mlp, FOLDER, &failure));
    REFUSED(moekit_mlp_save(variant(1, 2), FOLDER, &failure), "would lose 'notes.txt'");
    REFUSED(moekit_mlp_save(variant(2, NAN), FOLDER, &failure), "experts.2.linear.2.bias");
    assert_true(folder_holds(mlp));
    REFUSED(moekit_mlp_save(mlp, "model/notes.txt", &failure), "Not a directory");
    REFUSED(moekit_mlp_save(mlp, "no/parent", &failure), "No such file");
    REFUSED(moekit_mlp_save(mlp, "", &failure), "No such file");
    write_text("model/config.json", "{\"model_type\": \"olmoe\"}");
    REFUSED(moekit_mlp_save(mlp, FOLDER, &failure), "its model_type is 'olmoe'");
    write_text("model/config.json", "{\"model_type\": \"moekit_mlp\", \"format_version\": 2}");
    REFUSED(moekit_mlp_save(mlp, FOLDER, &failure), "format_version 2 is newer");
    assert_int_equal(remove("model/config.json"), 0);
    REFUSED(moekit_mlp_save(mlp, FOLDER, &failure), "config.json: No such file");
    write_text("model/model.safetensors.index.json", "{}");
    REFUSED(moekit_mlp_save(mlp, FOLDER, &failure), "would hide the new weights");
}

static int remove_model(void **state) {
    remove_tree(FOLDER);
    return leave_empty_folder(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_new_folder),
        TEST(an_empty_folder),
        TEST(over_the_same_config),
        TEST(over_another_config),
        TEST(a_reader_never_mixes_two_saves),
        TEST(a_link_stays_a_link),
        TEST(what_killed_saves_left_is_no_obstacle),
        TEST(nothing_else_is_lost),
    };
    return cmocka_run_group_tests(tests, enter_new_folder, remove_model);
}
