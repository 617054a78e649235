/* The input is read as a profile, and as a trace that is then simulated and drawn. */
#include "harness.h"

#include "cache/profile.h"
#include "report/page.h"

static void read_profile(const char *path) {
    moekit_error error = {0};
    struct mk_profile profile = {0};
    if (fuzz_succeeded(mk_profile_open(&profile, path, 1 << 14, &error), &error)) {
        static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
        fuzz_require(mk_profile_save(&profile, &lock, &error) == MOEKIT_OK,
                     "a profile can be saved");
        struct mk_profile saved = {0};
        fuzz_require(mk_profile_open(&saved, path, 1, &error) == MOEKIT_OK, "and read again");
        mk_profile_close(&saved);
    }
    mk_profile_close(&profile);
}

static bool has_one_size(const struct load *load) {
    return load->used_bytes == load->used * load->largest_bytes;
}

static void check_point(const struct load *load, const struct point *point) {
    for (int policy = 0; policy < POLICY_COUNT; policy++) {
        double rate = point->outcomes[policy].hit_rate;
        fuzz_require(rate >= 0 && rate <= 1, "a hit rate is a fraction");
        fuzz_require(point->budget < load->used_bytes || rate == 1, "what fits is read once");
        fuzz_require(!has_one_size(load) || rate <= point->outcomes[POLICY_OPTIMAL].hit_rate,
                     "no policy beats the optimal one");
    }
    fuzz_require(point->outcomes[POLICY_MOEKIT].hit_rate >= point->target_percent / 100.0,
                 "a target's budget reaches it");
}

static void report_trace(const char *path) {
    moekit_error error = {0};
    struct analysis analysis;
    struct report_options options = {.trace = path, .machine.ram_budget = 1 << 14, .threads = 1};
    if (fuzz_succeeded(analyse(&analysis, &options, &error), &error)) {
        for (int i = 0; i < analysis.point_count; i++)
            check_point(&analysis.load, &analysis.points[i]);
        FILE *nowhere = fopen("/dev/null", "w");
        fuzz_require(nowhere, "a stream for the page");
        write_page(nowhere, &(struct page){&analysis, path});
        fclose(nowhere);
    }
    analysis_free(&analysis);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = fuzz_write("records.jsonl", data, size);
    report_trace(path);
    read_profile(path);
    return 0;
}
