/* The profile and the trace: what they may replace, and what they hold after several runs. */
#include "cache/profile.h"
#include "cache/trace.h"
#include "disk_model.h"
#include "os/process.h"
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/wait.h>
#endif

static const char TRACE[] = "trace";
static const char PROFILE[] = "profile";
static const int32_t expert = 3;

static void write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "wb");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int64_t size_of(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 ? facts.st_size : -1;
}

static void neither_replaces_another_kind_of_file(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    write_text("config.json", "{\"model_type\": \"olmoe\"}\n");
#ifdef _WIN32 /* where making a link takes a privilege */
    const char *const names[] = {model->path, "config.json"};
#else
    assert_int_equal(symlink(model->path, "link"), 0);
    const char *const names[] = {model->path, "link", "config.json"};
#endif
    for (int i = 0; i < 2 * MK_COUNT(names); i++) {
        moekit_cache_options options = moekit_default_cache_options();
        *(i % 2 ? &options.trace : &options.profile) = names[i / 2];
        moekit_cache *cache = NULL;
        REFUSED(moekit_cache_create(&options, &cache, &failure),
                i % 2 ? "which is not a trace" : "no moekit-profile");
    }
    unlink("link");
    unlink("config.json");
}

static void nor_one_that_appears_later(void **state) {
    moekit_cache *caches[] = {cache_with((moekit_cache_options){.trace = "late"}),
                              cache_with((moekit_cache_options){.profile = "late"})};
    write_text("late", "GGUF");
    for (int i = 0; i < MK_COUNT(caches); i++) {
        REFUSED(moekit_cache_save(caches[i], &failure), "late");
        assert_int_equal(size_of("late"), 4);
    }
    unlink("late");
}

static void a_trace_replaces_an_empty_file_or_an_older_trace(void **state) {
    write_text(TRACE, "");
    for (int run = 0; run < 2; run++)
        OK(moekit_cache_save(cache_with((moekit_cache_options){.trace = TRACE}), &failure));
    assert_true(size_of(TRACE) > 0);
    unlink(TRACE);
}

static int64_t profiled_tokens(void) {
    struct mk_profile profile = {0};
    OK(mk_profile_open(&profile, PROFILE, MOEKIT_UNLIMITED, &failure));
    int64_t tokens = 0;
    for (const struct mk_profile_layer *layer = profile.layers; layer; layer = layer->next) {
        assert_int_equal(layer->total.uses[expert], layer->total.tokens);
        tokens += layer->total.tokens;
    }
    mk_profile_close(&profile);
    return tokens;
}

static void a_save_adds_only_what_is_new(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *caches[] = {cache_with((moekit_cache_options){.profile = PROFILE}),
                              cache_with((moekit_cache_options){.profile = PROFILE})};
    const moekit_layer *first = cached_layer(model, 0, caches[0], 1);
    OK(use_experts(first, &expert, 1));
    for (int index = 0; index < 2; index++)
        OK(use_experts(cached_layer(model, index, caches[1], 1), &expert, 1));
    for (int i = 0; i < 4; i++) OK(moekit_cache_save(caches[i % 2], &failure));
    assert_int_equal(profiled_tokens(), 3);

    /* A save that fails keeps its counts for the next one. */
    OK(use_experts(first, &expert, 1));
    assert_true(mk_rename(PROFILE, "aside"));
    write_text(PROFILE, "damaged");
    REFUSED(moekit_cache_save(caches[0], &failure), "no moekit-profile");
    assert_true(mk_rename("aside", PROFILE));
    OK(moekit_cache_save(caches[0], &failure));
    assert_int_equal(profiled_tokens(), 4);

    unlink(PROFILE);
    OK(moekit_cache_save(caches[0], &failure));
    assert_int_equal(profiled_tokens(), 2);
    unlink(PROFILE);
}

static void an_idle_run_leaves_the_counts_alone(void **state) {
    write_text(PROFILE,
               "{\"format\":\"moekit-profile\",\"version\":1}\n"
               "{\"index\":0,\"experts\":1,\"bytes\":1,\"shared_bytes\":0,\"file_bytes\":1,"
               "\"shared_file_bytes\":0,\"tokens\":0,\"uses\":[9,0]}\n");
    int64_t size = size_of(PROFILE);
    OK(moekit_cache_save(cache_with((moekit_cache_options){.profile = PROFILE}), &failure));
    assert_int_equal(size_of(PROFILE), size); /* 9 counted twice would take another digit */
    unlink(PROFILE);
}

enum { PROCESSES = 4, SAVES = 25 };

static bool count_and_save_often(void) {
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct mk_profile profile = {0};
    struct mk_profile_layer *layer = NULL;
    struct mk_layer_shape shape = {.experts = DISK_EXPERTS, .bytes = {1}};
    bool ok = mk_profile_open(&profile, PROFILE, 1, NULL) == MOEKIT_OK &&
              mk_profile_find(&profile, &shape, &layer, NULL) == MOEKIT_OK;
    for (int i = 0; ok && i < SAVES; i++) {
        mk_profile_observe(layer, &(struct mk_demand){expert, 1}, 1, 1);
        ok = mk_profile_save(&profile, &lock, NULL) == MOEKIT_OK;
    }
    mk_profile_close(&profile);
    return ok;
}

static void processes_that_save_at_once_lose_nothing(void **state) {
#ifdef _WIN32
    char own_path[MK_PATH_MAX];
    assert_true(mk_program_path(own_path));
    intptr_t children[PROCESSES];
    for (int i = 0; i < PROCESSES; i++)
        children[i] = _spawnl(_P_NOWAIT, own_path, "child", "save", NULL);
    for (int i = 0, status = -1; i < PROCESSES; i++)
        assert_true(_cwait(&status, children[i], 0) != -1 && !status);
#else
    for (int i = 0; i < PROCESSES; i++)
        if (fork() == 0) _exit(!count_and_save_often());
    for (int i = 0, status = -1; i < PROCESSES; i++) assert_true(wait(&status) > 0 && !status);
#endif
    assert_int_equal(profiled_tokens(), PROCESSES * SAVES);
    unlink(PROFILE);
}

static void a_trace_declares_the_same_weights_once(void **state) {
    struct disk_model *models[] = {disk_model_of(false, MOEKIT_PRECISION_FAST),
                                   disk_model_of(false, MOEKIT_PRECISION_FAST)};
    moekit_cache *cache = cache_with((moekit_cache_options){.trace = TRACE});
    for (int i = 0; i < 8; i++)
        OK(use_experts(cached_layer(models[i % 2], i / 2 % 2, cache, 1), &expert, 1));
    OK(moekit_cache_save(cache, &failure));
    struct mk_recording recording;
    OK(mk_recording_read(&recording, TRACE, &failure));
    assert_int_equal(recording.layer_count, 4);
    assert_int_equal(recording.call_count, 8);
    for (int i = 0; i < 8; i++) assert_int_equal(recording.calls[i].layer, i % 4);
    mk_recording_free(&recording);
    unlink(TRACE);
}

static bool stop(void *context) { return true; }

static void an_interrupted_call_is_not_traced(void **state) {
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    moekit_cache *cache = cache_with((moekit_cache_options){.trace = TRACE});
    const moekit_layer *layer = cached_layer(model, 0, cache, 1);
    OK(use_experts(layer, &expert, 1));
    moekit_set_interrupt_check(stop, NULL);
    moekit_status status = use_experts(layer, &expert, 1);
    moekit_set_interrupt_check(NULL, NULL);
    assert_int_equal(status, MOEKIT_ERR_INTERRUPTED);
    assert_true(mk_set_length(model->descriptor, 0));
    REFUSED(use_experts(layer, &(int32_t){0}, 1), "truncated");
    OK(moekit_cache_save(cache, &failure));
    struct mk_recording recording;
    OK(mk_recording_read(&recording, TRACE, &failure));
    assert_int_equal(recording.call_count, 1);
    mk_recording_free(&recording);
    unlink(TRACE);
}

static void unknown_keys_may_be_long_or_deep_or_look_familiar(void **state) {
    const char *other = "\"a\":{\"b\":[[[[{\"c\":1}]]]]},\"format\":\"chat\"";
    FILE *file = fopen(TRACE, "w");
    assert_non_null(file);
    fprintf(file, "{\"prompt\":\"%20000s\",\"format\":\"moekit-trace\",\"version\":1}\n", "");
    fprintf(file, "{\"index\":0,\"experts\":8,\"bytes\":1,\"shared_bytes\":0,\"file_bytes\":1,");
    fprintf(file, "\"shared_file_bytes\":0,\"layer\":\"mlp\",%s}\n", other);
    fprintf(file, "{\"layer\":0,\"tokens\":1,\"ids\":[1],\"experts\":8,%s}\n", other);
    assert_int_equal(fclose(file), 0);
    struct mk_recording recording;
    OK(mk_recording_read(&recording, TRACE, &failure));
    assert_true(recording.layer_count == 1 && recording.call_count == 1);
    mk_recording_free(&recording);
    unlink(TRACE);
}

int main(int argc, char **argv) {
    if (argc > 1) return !count_and_save_often();
    const struct CMUnitTest tests[] = {
        TEST(neither_replaces_another_kind_of_file),
        TEST(nor_one_that_appears_later),
        TEST(a_trace_replaces_an_empty_file_or_an_older_trace),
        TEST(a_save_adds_only_what_is_new),
        TEST(an_idle_run_leaves_the_counts_alone),
        TEST(processes_that_save_at_once_lose_nothing),
        TEST(a_trace_declares_the_same_weights_once),
        TEST(an_interrupted_call_is_not_traced),
        TEST(unknown_keys_may_be_long_or_deep_or_look_familiar),
    };
    return cmocka_run_group_tests(tests, enter_new_folder, leave_empty_folder);
}
